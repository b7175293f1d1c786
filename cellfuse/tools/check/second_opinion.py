"""Asks onnxruntime how far it differs from itself, before a difference that may be rounding is believed.

The float64 reference shows one draw of each side's error, and two kinds of model make that a matter of luck.
In a quantised one, a value that rounds to another level can change all that follows it. Others, such as
voices, amplify errors in one direction only, and either side's may happen to have little of that direction.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from cellfuse.frontend.onnx.nudging import nudged, with_nudged_weights
from cellfuse.tools.check.matching import (
    ALLOWED_RATIO,
    Matcher,
    distance,
    is_quantised,
    peers_of_differing,
    slices,
)
from cellfuse.tools.check.oracle import Oracle, OracleError
from cellfuse.tools.check.oracle_process import Arrays
from cellfuse.tools.check.report import Comparison

# Units in the last place of float32, in each trial. One is enough for every sum to round afresh.
_NUDGES = (1,) * 6
_QUANTISED_NUDGES = (4, 4, 16, 16, 64, 64)


def reconsidered(
    comparisons: Sequence[Comparison],
    matcher: Matcher,
    ours: Mapping[str, np.ndarray],
    theirs: Mapping[str, np.ndarray],
    threads: int | None,
) -> list[Comparison]:
    """The comparisons, with those excused that onnxruntime's own variation explains.

    Only outputs that onnxruntime gives for our own file are excused, so a change in another file never is.
    """
    found = {x.output: x for x in comparisons}
    if is_quantised(matcher.model):
        nudges: Sequence[int] = _QUANTISED_NUDGES
        doubted = [
            x.output for x in comparisons if (x.diverges or not x.ok) and x.largest_difference is not None
        ]
    else:
        nudges, doubted = (
            _NUDGES,
            [x.output for x in comparisons if x.verdict == "differs" and x.is_near_rounding],
        )
    if not doubted:
        return list(comparisons)
    with Oracle(threads) as oracle, suppress(OracleError):
        oracle.load(matcher.model.proto)
        usual = oracle.run(matcher.feed)
        doubted = [x for x in doubted if x in usual and np.array_equal(usual[x], theirs[x], equal_nan=True)]
        runs, plain = _plain_runs(oracle, matcher, nudges), Arrays()
        while doubted and (results := next(runs, None)):
            plain = plain or results
            for name in list(doubted):
                if excused := _excused(found[name], matcher, ours[name], plain[name], results[name]):
                    found[name] = excused
                    doubted.remove(name)
    return list(found.values())


def _plain_runs(oracle: Oracle, matcher: Matcher, nudges: Sequence[int]) -> Iterator[Arrays]:
    """Yields the results on one thread and without rewrites, and then those for nudged floats."""
    oracle.load(matcher.model.proto, is_plain=True)
    yield oracle.run(matcher.feed)
    rng = np.random.default_rng(0)
    for most in nudges:
        oracle.load(with_nudged_weights(matcher.model.proto, most, rng), is_plain=True)
        yield oracle.run({name: nudged(x, most, rng) for name, x in matcher.feed.items()})


def _excused(
    found: Comparison, matcher: Matcher, ours: np.ndarray, plain: np.ndarray, again: np.ndarray
) -> Comparison | None:
    if not ours.shape == plain.shape == again.shape:
        return None
    agree, is_telling = matcher.agreeing(ours, plain), matcher.is_telling(plain)
    peers = peers_of_differing(plain, agree)
    ours, plain, again = (np.where(peers, x, np.zeros_like(x)) for x in (ours, plain, again))
    gap, spread = distance(ours, plain), distance(again, plain)
    if agree.all():
        why = f"{gap.max():.2g} once onnxruntime has one thread and rewrites nothing"
    elif _is_like_noise(gap, spread) and not _is_biased(ours, plain, again, matcher.atol):
        why = f"onnxruntime differs from itself by {spread.max():.2g} when the last bits of floats change"
        is_telling &= bool(ALLOWED_RATIO * spread.mean() < distance(plain, np.zeros_like(plain)).mean())
    else:
        return None
    summary = f"largest difference {found.largest_difference:.2g}; {why}"
    return replace(Comparison(found.output, "matches", summary, found.largest_difference), telling=is_telling)


def _is_like_noise(gap: np.ndarray, spread: np.ndarray) -> bool:
    return np.isfinite(spread).all() and all(f(gap) <= ALLOWED_RATIO * f(spread) for f in (np.max, np.mean))


def _is_biased(ours: np.ndarray, plain: np.ndarray, again: np.ndarray, atol: float) -> bool:
    """Whether a whole step, row or channel is off in one direction. Rounding goes either way."""
    shifts = [np.where(x < plain, -1, 1) * distance(x, plain) for x in (ours, again)]
    worst = ([np.abs(x.mean(1)).max() for x in rows] for rows in slices(*shifts))
    return any(own > max(atol, ALLOWED_RATIO * other) for own, other in worst)
