"""A numba compiler pipeline that generates the same arithmetic as the default one, in less time.

The default pipeline optimizes every function twice and generates its machine code, and then does both again in each
caller. This one optimizes once, when a kernel's callees have been linked into it. It builds on numba's internals, so
`jit` uses it only with the tested releases.
"""

from typing import Any, ClassVar

import llvmlite.binding as llvm  # type: ignore[import-untyped]
import numpy as np
from numba.core import cgutils, codegen, compiler, lowering, typed_passes, types
from numba.core.compiler_machinery import register_pass
from numba.core.runtime import rtsys
from numba.np import arrayobj

_WRAPPER_MODULE_NAME = "wrapper"  # numba's name for the module that converts Python arguments and results.


class _InternalLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """LLVM IR that is only linked into callers, so it needs neither full optimization nor machine code."""

    def add_llvm_module(self, module: Any) -> None:
        self._run_passes(module, "sroa", "simplify_cfg", "instruction_combine", "refprune")
        self._final_module.link_in(module)

    def _run_passes(self, module: Any, *pass_names: str) -> None:
        module.data_layout = self._codegen._data_layout
        manager = llvm.create_new_module_pass_manager()
        for name in pass_names:
            getattr(manager, f"add_{name}_pass")()
        manager.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelLibrary(_InternalLibrary):
    """Machine code that Python calls. The wrapper only calls the C API, so it is linked after the optimization."""

    def add_llvm_module(self, module: Any) -> None:
        if module.name != _WRAPPER_MODULE_NAME:
            super().add_llvm_module(module)
            return
        self._run_passes(module, "sroa", "simplify_cfg")
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")  # Selects LLVM's fast instruction selection.
        self._wrapper_module = module

    def _optimize_final_module(self) -> None:
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)
        self._final_module.link_in(self._wrapper_module)
        self._final_module.link_in(rtsys.library._get_module_for_linking(), preserve=True)

    _finalize_final_module = codegen.JITCodeLibrary._finalize_final_module


def _is_plain_allocation(function: Any, arguments: Any) -> bool:
    """Match ``np.empty(shape, dtype)`` and ``np.zeros(shape, dtype)``, which numba compiles anew for each type."""
    if not (
        isinstance(function, types.Function) and function.typing_key in (np.empty, np.zeros) and len(arguments) == 2
    ):
        return False
    shape, dtype = arguments
    sizes = shape.types if isinstance(shape, types.BaseTuple) else (shape,)
    return isinstance(dtype, types.NumberClass) and all(types.unliteral(size) == types.intp for size in sizes)


class _TypingContext:
    """A view of numba's typing context that types plain allocations itself, and caches the signatures of operators."""

    _operator_signatures: ClassVar[dict[Any, Any]] = {}

    def __init__(self, context: Any, can_allocate: bool) -> None:
        self._context, self._can_allocate = context, can_allocate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if self._can_allocate and not keywords and _is_plain_allocation(function, arguments):
            shape, dtype = arguments
            axis_count = len(shape) if isinstance(shape, types.BaseTuple) else 1
            return types.Array(dtype.dtype, axis_count, "C")(shape, dtype)
        if keywords or getattr(getattr(function, "typing_key", None), "__module__", None) != "_operator":
            return self._context.resolve_function_type(function, arguments, keywords)
        if (key := (function, self._can_allocate, *arguments)) not in self._operator_signatures:
            self._operator_signatures[key] = self._context.resolve_function_type(function, arguments, keywords)
        return self._operator_signatures[key]


@register_pass(mutates_CFG=True, analysis_only=False)
class _KernelTypeInference(typed_passes.NopythonTypeInference):  # type: ignore[misc]
    """Infer types with a `_TypingContext`."""

    _name = "roadbench_kernel_type_inference"

    def run_pass(self, state: Any) -> Any:
        context = state.typingctx
        state.typingctx = _TypingContext(context, state.flags.nrt)
        try:
            return super().run_pass(state)
        finally:
            state.typingctx = context


class _CompactLower(lowering.Lower):  # type: ignore[misc]
    """Emit less IR for scalar variables and for elements of contiguous arrays, which are most of a kernel."""

    def delvar(self, name: str) -> None:
        if self.context.enable_nrt and self.context.data_model_manager[self.typeof(name)].contains_nrt_meminfo():
            super().delvar(name)

    def _lower_call_normal(self, function: Any, expression: Any, signature: Any) -> Any:
        if expression.kws or expression.vararg or not _is_plain_allocation(function, signature.args):
            return super()._lower_call_normal(function, expression, signature)
        context, builder, shape_name = self.context, self.builder, expression.args[0].name
        shape = arrayobj._parse_shape(context, builder, self.typeof(shape_name), self.loadvar(shape_name))
        array = arrayobj._empty_nd_impl(context, builder, signature.return_type, shape)
        if function.typing_key is np.zeros:
            cgutils.memset(builder, array.data, builder.mul(array.itemsize, array.nitems), 0)
        return array._getvalue()

    def lower_getitem(self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if (pointer := self._get_element_pointer(array, index)) is None:
            return super().lower_getitem(result_type, expression, array, index, signature)
        array_type = self.typeof(array.name)
        element = arrayobj.load_item(self.context, self.builder, array_type, pointer)
        return self.context.cast(self.builder, element, array_type.dtype, result_type)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> None:
        if (pointer := self._get_element_pointer(array, index)) is None:
            super().lower_setitem(array, index, value, signature)
            return
        array_type = self.typeof(array.name)
        element = self.context.cast(self.builder, self.loadvar(value.name), self.typeof(value.name), signature.args[2])
        element = self.context.cast(self.builder, element, signature.args[2], array_type.dtype)
        arrayobj.store_item(self.context, self.builder, array_type, element, pointer)

    def _get_element_pointer(self, array: Any, index: Any) -> Any:
        """Return the address of ``array[index]``, or None unless it is one number of a C-contiguous array."""
        context, builder = self.context, self.builder
        array_type, index_type = self.typeof(array.name), self.typeof(index.name)
        is_tuple = isinstance(index_type, types.BaseTuple)
        index_types = index_type.types if is_tuple else (index_type,)
        if not (
            type(array_type) is types.Array
            and (array_type.layout, array_type.ndim) == ("C", len(index_types))
            and isinstance(array_type.dtype, types.Number | types.Boolean)
            and all(isinstance(axis_type, types.Integer) for axis_type in index_types)
        ):
            return None
        model, array_value = context.data_model_manager[array_type], self.loadvar(array.name)
        shape = cgutils.unpack_tuple(builder, model.get(builder, array_value, "shape"))
        indices = cgutils.unpack_tuple(builder, self.loadvar(index.name)) if is_tuple else [self.loadvar(index.name)]
        axes = zip(index_types, indices, shape, strict=True)
        indices = [arrayobj.fix_integer_index(context, builder, *axis) for axis in axes]  # Wraps negative ones.
        data = model.get(builder, array_value, "data")
        return cgutils.get_item_pointer2(
            context, builder, data, shape, None, "C", indices, boundscheck=context.enable_boundscheck
        )


@register_pass(mutates_CFG=True, analysis_only=False)
class _KernelLowering(typed_passes.BaseNativeLowering):  # type: ignore[misc]
    """Lower with `_CompactLower` into the library that suits the function."""

    _name = "roadbench_kernel_lowering"
    lowering_class = _CompactLower

    def run_pass(self, state: Any) -> bool:
        is_internal = state.flags.no_compile = state.flags.no_cpython_wrapper
        library_type = _InternalLibrary if is_internal else _KernelLibrary
        state.library = library_type(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        super().run_pass(state)
        if is_internal:
            # Callers find a library by its entry point, which must be a unique builtin. This one is never called.
            state["cr"] = state.cr._replace(cfunc=object().__dir__)
            state.targetctx.insert_user_function(state.cr.cfunc, state.cr.fndesc, [state.library])
        return True


class KernelCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """numba's nopython pipeline, with this module's type inference and lowering."""

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        replacements = {
            typed_passes.NopythonTypeInference: _KernelTypeInference,
            typed_passes.NativeLowering: _KernelLowering,
        }
        manager.passes = [(replacements.get(pass_type, pass_type), text) for pass_type, text in manager.passes]
        manager.finalize()
        return [manager]
