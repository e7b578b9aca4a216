"""A method with a fault in it, on one rank only."""

from ddl_mpi.methods.diffusion import Diffusion


class Crashing(Diffusion):
    def step(self, iteration):
        if iteration == 2 and self.network.nodes.start > 0:
            raise ZeroDivisionError("a fault in the method")
        super().step(iteration)
