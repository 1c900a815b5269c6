"""An import-linter contract against import cycles between files."""

from graphlib import CycleError, TopologicalSorter

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class AcyclicModulesContract(Contract):
    """A contract that forbids import cycles, including those through function-level imports.

    The built-in `acyclic_siblings` contract does not detect a cycle through an `__init__.py`.
    """

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        """Return a `ContractCheck` that fails and records one cycle if `graph` is cyclic."""
        imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        """Print the cycle recorded in `check`, in import order."""
        output.print_error(" -> ".join(reversed(check.metadata["cycle"])))
