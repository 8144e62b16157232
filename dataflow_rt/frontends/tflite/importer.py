"""From a file to a graph: the entry point, its inputs and outputs, its state and its batch."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.tflite import translations
from dataflow_rt.frontends.tflite.node import ON_REALS, ON_STORED
from dataflow_rt.frontends.tflite.schema import FileTensor, ModelFile, Signature, Subgraph
from dataflow_rt.frontends.tflite.scope import Import, Scope
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.dims import Dim, symbol
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.passes.folding import fold_constants
from dataflow_rt.passes.rows import find_row_axes

_BATCH = symbol("batch")


def import_model(data: bytes, signature: str | None = None, expose_state: bool = False) -> Graph:
    file = ModelFile(data)
    return with_free_batch(partial(_build, file, entry_point(file, signature), expose_state))


def with_free_batch(build: Callable[[Dim], Graph]) -> Graph:
    """The model for any batch, if each row provably gets the answer that it would alone. Else as declared."""
    with suppress(ModelError):
        graph = build(_BATCH)
        ends = (*graph.inputs, *graph.outputs)
        if all((x.type.known_shape or ())[:1] == (_BATCH,) for x in ends) and find_row_axes(
            fold_constants(graph)
        ):
            return graph
    return build(1)


@cache
def supported_operators() -> frozenset[str]:
    for module in pkgutil.iter_modules(translations.__path__, f"{translations.__name__}."):
        import_module(module.name)
    return frozenset({*ON_REALS, *ON_STORED})


@dataclass(frozen=True)
class EntryPoint:
    """`aliases` are the signature's names for the inputs."""

    subgraph: Subgraph
    aliases: dict[str, FileTensor]


def entry_point(file: ModelFile, signature: str | None = None, index: int = 0) -> EntryPoint:
    """A signature's subgraph, or else the one at an index."""
    if signature is None:
        chosen = next((s for s in file.signatures.values() if s.subgraph == index), Signature(index, {}))
    elif (chosen := file.signatures.get(signature)) is None:  # type: ignore[assignment]
        raise ModelError(f"there is no signature {signature!r}; the model has {list(file.signatures)}")
    subgraph = file.subgraph(chosen.subgraph)
    if missing := sorted({operator.kind for operator in subgraph.operators} - supported_operators()):
        raise ModelError(f"the model uses operators that are not supported: {', '.join(missing)}")
    if any(position >= len(subgraph.tensors) for position in chosen.inputs.values()):
        raise ModelError("the file is damaged: a signature names a tensor that is not there")
    return EntryPoint(
        subgraph, {name: subgraph.tensors[position] for name, position in chosen.inputs.items()}
    )


def unused_name(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    return next(n for n in (name, *(f"{name}_{i + 1}" for i in range(len(taken)))) if n not in taken)


def declare_input(builder: GraphBuilder, tensor: FileTensor, batch: Dim) -> Operand:
    shape: list[Dim | None] = [None if size < 0 else size for size in tensor.signature]
    if batch != 1 and shape[:1] in ([1], [None]):
        shape[0] = batch
    name = unused_name(tensor.name, (x.name for x in builder.inputs))
    return builder.input(name, tensor.dtype, shape, quantization=tensor.quantization)


def declare_output(builder: GraphBuilder, tensor: FileTensor, value: Operand | str) -> None:
    if not isinstance(value, Operand):
        raise ModelError(f"output {tensor.name!r} is a resource, not a tensor")
    name = unused_name(tensor.name, (taken for taken, _ in builder.outputs))
    if value.quantization is not tensor.quantization:
        labelled = Operand(name, replace(value.type, value=None), False, tensor.quantization)
        builder.append(Operation("Identity", (value,), (labelled,), {}, name))
        value = labelled
    builder.output(name, value)


def input_aliases(
    aliases: dict[str, FileTensor], inputs: Iterable[tuple[FileTensor, Operand]]
) -> dict[str, str]:
    names = {tensor: operand.name for tensor, operand in inputs}
    return {alias: names[tensor] for alias, tensor in aliases.items() if tensor in names}


def _build(file: ModelFile, entry: EntryPoint, expose_state: bool, batch: Dim) -> Graph:
    subgraph = entry.subgraph
    builder = GraphBuilder(subgraph.name)
    scope = Scope(Import(file, batch), builder)
    inputs = [declare_input(builder, tensor, batch) for tensor in subgraph.inputs]
    states = _first_states(file, subgraph) if expose_state else {}
    scope.variables.update({key: declare_input(builder, tensor, batch) for key, tensor in states.items()})
    for tensor, value in zip(subgraph.outputs, scope.call(subgraph, inputs), strict=True):
        declare_output(builder, tensor, value)
    for key, tensor in states.items():
        declare_output(builder, replace(tensor, name=f"{tensor.name}:next"), scope.variables[key])
    return builder.build(input_aliases(entry.aliases, zip(subgraph.inputs, inputs, strict=True)))


def _first_states(file: ModelFile, subgraph: Subgraph) -> dict[FileTensor | str, FileTensor]:
    """Each variable tensor and resource, as the tensor that stands for it among the inputs."""
    states: dict[FileTensor | str, FileTensor] = {x: x for x in subgraph.tensors if x.is_variable}
    scope = Scope(Import(file), GraphBuilder())
    scope.call(subgraph, [declare_input(scope.builder, tensor, 1) for tensor in subgraph.inputs])
    for name, tensor in scope.model.resources.items():
        states[name] = replace(tensor, name=name)
    return states
