"""Calling a compiled kernel without numba's compiler, whose start would take longer than a short run."""

import ctypes
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from llvmlite import binding
from numba import _dynfunc  # type: ignore[attr-defined]
from numba.core.runtime import _nrt_python  # type: ignore[attr-defined]

from ddl_mpi.runtime.jit_cache import config


class MachineCode(NamedTuple):
    object_file: bytes
    wrapper: str
    """The symbol of the function that Python calls."""
    environment: str
    """The symbol through which that finds its `constants`."""
    constants: list[Any]
    externals: list[str]

    @classmethod
    def of(cls, compiled: Any) -> MachineCode:
        """From one of numba's results."""
        module = compiled.library._final_module
        values = *module.functions, *module.global_variables
        return cls(
            compiled.library._get_compiled_object(),
            compiled.fndesc.llvm_cpython_wrapper_name,
            compiled.fndesc.env_name,
            list(compiled.environment.consts),
            [value.name for value in values if value.is_declaration and not value.name.startswith("llvm.")],
        )

    def load(self, module: ModuleType, name: str) -> Callable[..., Any] | None:
        """None if it needs a symbol that only numba's compiler would supply."""
        _supply_allocator()
        if not all(map(_is_supplied, self.externals)):
            return None
        # An engine of its own, or its calls might reach another kernel's copy of a function.
        machine = binding.Target.from_default_triple().create_target_machine(jit=True)
        use_lmm = config.USE_LLVMLITE_MEMORY_MANAGER
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine, use_lmm)
        engine.add_object_file(binding.ObjectFileRef.from_data(self.object_file))
        engine.finalize_object()
        environment = _dynfunc.Environment(vars(module))
        environment.consts[:] = self.constants
        slot = ctypes.c_void_p.from_address(engine.get_global_value_address(self.environment))
        slot.value = id(environment)
        address = engine.get_function_address(self.wrapper)
        return _dynfunc.make_function(module, name, "", address, environment, (engine,))


@cache
def _supply_allocator() -> None:
    for name, address in _nrt_python.c_helpers.items():
        binding.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


@cache
def _is_supplied(symbol: str) -> bool:
    return bool(binding.address_of_symbol(symbol))
