"""The experiments of Liang et al. (2014), from the configs in configs/paper."""
