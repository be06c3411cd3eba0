"""numba's compiler, without the work that this package's code gains nothing from."""

from types import CodeType, SimpleNamespace
from typing import Any

from llvmlite import binding
from numba import types

from torchitl._core.private import Compiler, JITCodeLibrary, ir, passes

# They serve `with`, array expressions and inlining by numba.
_NEEDLESS_PASSES = {"with_lifting", "nopython_rewrites", "inline_inlinables"}


class _Library(JITCodeLibrary):
    unrolled = True

    def _optimize_functions(self, module: Any) -> None:
        """Only put variables into registers. The rest is done once, after inlining."""
        module.data_layout = self._codegen._data_layout
        manager = binding.ModulePassManager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
        manager.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        if self.unrolled:
            return super()._optimize_final_module()
        # As in numba, reference counts are pruned between inlining and the full optimisation.
        inliner, builder = self._codegen._module_pass_manager(opt=0, cost="cheap")
        inliner.run(self._final_module, builder)
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization, options.loop_unrolling = True, False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        manager = builder.getModulePassManager()
        manager.add_refprune_pass()
        return manager.run(self._final_module, builder)


class _HelperLibrary(_Library):
    """It stops at LLVM's IR. numba would make machine code of it, and again within each caller."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """Without machine code, there is no address to store the function's environment at."""
        return SimpleNamespace(set_env=lambda *_: None) if self._finalized else self._codegen


@passes.register_pass(mutates_CFG=False, analysis_only=True)
class _DropReferenceCounts(passes.AnalysisPass):
    """A function that only borrows its caller's arrays needs no atomic counts around them."""

    _name = "torchitl_drop_reference_counts"

    def __init__(self) -> None:  # numba declares it abstract
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        kinds, models = state.typemap, state.targetctx.data_model_manager

        def is_counted(variable: Any) -> bool:
            return models[kinds[variable.name]].contains_nrt_meminfo()

        def borrows(statement: Any) -> bool:
            if isinstance(statement, (ir.SetItem, ir.StaticSetItem)):  # a copy may take a buffer
                return not is_counted(statement.value)
            if not any(map(is_counted, statement.list_vars())):
                return True
            if not isinstance(statement, ir.Assign):
                return False
            source, operation = statement.value, getattr(statement.value, "op", None)
            if not is_counted(statement.target) or isinstance(source, (ir.Arg, ir.Var)):
                return True
            if operation in ("getitem", "static_getitem"):  # a view, unless an array is the index
                whole = kinds[source.value.name]
                is_plain = isinstance(whole, (types.Array, types.BaseTuple))
                return is_plain and sum(map(is_counted, source.list_vars())) == 1
            return operation in ("build_tuple", "exhaust_iter")

        if all(borrows(each) for block in state.func_ir.blocks.values() for each in block.body):
            state.targetctx = state.targetctx.subtarget(enable_nrt=False)
        return False


class Pipeline(Compiler):
    """For functions that Python calls."""

    library_class = _Library

    def define_pipelines(self) -> Any:
        (manager,) = super().define_pipelines()
        nests = any(isinstance(each, CodeType) for each in self.state.func_id.code.co_consts)
        needless = _NEEDLESS_PASSES if nests else _NEEDLESS_PASSES | {"inline_closure_likes"}
        manager.passes = [each for each in manager.passes if each[0].name() not in needless]
        lowering = [each[0].name() for each in manager.passes].index("native_lowering")
        manager.passes.insert(lowering, (_DropReferenceCounts, "drop reference counts"))
        return [manager]

    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = self.library_class(codegen, function.__qualname__)
        self.state.library.unrolled = getattr(function, "unrolled", True)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class HelperPipeline(Pipeline):
    """For functions that only compiled code calls."""

    library_class = _HelperLibrary
