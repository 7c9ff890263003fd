"""Replaces each attention in a jaxpr by one equation of `attention_p`."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxquant.compat import open_jaxpr, replaced
from jaxquant.formats.trees import Shape
from jaxquant.native import library
from jaxquant.native.native_or_jnp import have_mesh_or_symbols
from jaxquant.ops.spec import Options
from jaxquant.transform.attention import fused
from jaxquant.transform.attention.graph import Graph, type_of, with_helpers_inlined
from jaxquant.transform.attention.layout import Layout
from jaxquant.transform.attention.pattern import Match, UnknownPatternError, has_softmax
from jaxquant.transform.jaxprs import CALLS, bind, last_uses, live_equations, variables

_HOLDERS = (*CALLS, "scan", "while", "cond", "shard_map")


class Unfused(NamedTuple):
    shape: Shape  # Of its weights.
    reason: str


class Rewritten(NamedTuple):
    jaxpr: Jaxpr | None  # None if it is unchanged.
    unfused: tuple[Unfused, ...]


# A layer that the user jitted must stay one jaxpr, so that it is still compiled only once.
_done: weakref.WeakKeyDictionary[Any, dict[Any, Rewritten]] = weakref.WeakKeyDictionary()


def with_fused_attention(closed: Jaxpr, options: Options) -> Jaxpr:
    if _refusal(options):
        return closed
    return _rewritten(closed, None, options.compute is not None).jaxpr or closed


def unfused_in(closed: Jaxpr, options: Options) -> tuple[Unfused, ...]:
    return _rewritten(closed, _refusal(options), options.compute is not None).unfused


def _refusal(options: Options) -> str | None:
    request = options.request
    if request.device.platform != "cpu":
        return "it is fused only on a CPU"
    if request.backend not in ("auto", "native"):
        return f"the back end {request.backend} was asked for by name"
    failure = library.load_failure()
    return failure and f"the native kernel cannot run: {failure}"


def _rewritten(closed: Jaxpr, refusal: str | None, may_round: bool) -> Rewritten:
    known = _done.setdefault(closed, {})
    if (refusal, may_round) not in known:
        known[refusal, may_round] = _Rewriter(refusal, may_round).run(closed)
    return known[refusal, may_round]


class _Rewriter:
    def __init__(self, refusal: str | None, may_round: bool) -> None:
        self._refusal, self._may_round = refusal, may_round
        self._unfused: list[Unfused] = []

    def run(self, closed: Jaxpr) -> Rewritten:
        jaxpr, _ = open_jaxpr(closed)
        eqns = list(map(self._with_inner_rewritten, jaxpr.eqns))
        if sum(eqn.primitive.name == "dot_general" for eqn in eqns) > 1:
            eqns = (
                self._fused(
                    jaxpr.replace(eqns=live_equations(with_helpers_inlined(eqns), jaxpr.outvars))
                )
                or eqns
            )
        is_same = list(map(id, eqns)) == list(map(id, jaxpr.eqns))
        return Rewritten(None if is_same else replaced(closed, eqns=eqns), tuple(self._unfused))

    def _with_inner_rewritten(self, eqn: JaxprEqn) -> JaxprEqn:
        def rewritten(value: Any) -> Any:
            """None if it is unchanged."""
            if type(value) is tuple:
                items = list(map(rewritten, value))
                return (
                    tuple(new or old for new, old in zip(items, value, strict=True))
                    if any(items)
                    else None
                )
            if not hasattr(value, "eqns"):
                return None
            result = _rewritten(value, self._refusal, self._may_round)
            self._unfused += result.unfused
            return result.jaxpr

        params = eqn.params.items() if eqn.primitive.name in _HOLDERS else ()
        changes = {name: new for name, value in params if (new := rewritten(value))}
        return eqn.replace(params=eqn.params | changes) if changes else eqn

    def _fused(self, jaxpr: Jaxpr) -> list[JaxprEqn] | None:
        eqns = jaxpr.eqns
        graph, last_use = Graph(eqns), last_uses(jaxpr)
        position = {id(eqn): i for i, eqn in enumerate(eqns)}
        fused_eqns = list(eqns)
        for i, side in _candidates(graph, eqns):
            try:
                self._check(eqns[i])
                match = Match(graph, eqns[i], side)
                span = eqns[position[id(match.first)] : i + 1]
                used_later = {
                    var for eqn in span for var in eqn.outvars if last_use.get(var, 0) > i
                }
                fused_eqns[i] = self._equation(match, span, used_later)
            except UnknownPatternError as error:
                self._unfused.append(Unfused(type_of(eqns[i].invars[side]).shape, str(error)))
        is_changed = any(new is not old for new, old in zip(fused_eqns, eqns, strict=True))
        return live_equations(fused_eqns, jaxpr.outvars) if is_changed else None

    def _check(self, product: JaxprEqn) -> None:
        types = list(map(type_of, product.invars))
        if self._refusal:
            raise UnknownPatternError(self._refusal)
        if have_mesh_or_symbols(types):
            raise UnknownPatternError("it runs on a mesh, or has a symbolic shape")
        if any(0 in own.shape for own in types):
            raise UnknownPatternError("it is empty")

    def _equation(self, match: Match, span: Sequence[JaxprEqn], used_later: set[Any]) -> JaxprEqn:
        """`span` has all the equations from the first product to the second."""
        made, chain = set(match.first.outvars), [match.first]
        for eqn in span[1:]:
            if made.intersection(variables(eqn.invars)):
                made.update(eqn.outvars)
                chain.append(eqn)
        inner = made.difference(match.last.outvars)
        has_side_branch = len(live_equations(chain, match.last.outvars)) < len(chain)
        if inner & used_later or has_side_branch or any(eqn.effects for eqn in chain):
            raise UnknownPatternError("its scores or its weights are also used for something else")
        inputs = [v for v in variables([a for eqn in chain for a in eqn.invars]) if v not in made]
        pattern, operands = match.pattern(inputs)
        if inner.intersection(variables(operands)):
            raise UnknownPatternError("a mask, a bias or a factor is computed from its scores")
        Layout(pattern)  # It raises if the kernel cannot take the axes.

        def as_written(*arrays: Any) -> list[Any]:
            env = dict(zip(inputs, arrays, strict=False))
            for eqn in chain:
                args = [a.val if isinstance(a, Literal) else env[a] for a in eqn.invars]
                with eqn.ctx.manager:
                    env.update(zip(eqn.outvars, bind(eqn, args), strict=True))
            return [env[match.last.outvars[0]]]

        body = jax.make_jaxpr(as_written)(*map(type_of, operands))
        params = fused.parameters(body, pattern, self._may_round)
        return match.last.replace(primitive=fused.attention_p, invars=operands, params=params)


def _candidates(graph: Graph, eqns: Sequence[JaxprEqn]) -> Iterator[tuple[int, int]]:
    """Each product that follows a softmax, and which of its operands does."""
    for i, eqn in enumerate(eqns):
        if eqn.primitive.name == "dot_general":
            sides = (side for side in (0, 1) if has_softmax(graph, graph.maker(eqn.invars[side])))
            if (side := next(sides, None)) is not None:
                yield i, side
