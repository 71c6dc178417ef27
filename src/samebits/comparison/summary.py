"""A comparison in words."""

from collections.abc import Iterator

from ..journal.steps import Json
from ..util.terminal import counted, one_line
from .results import Comparison, ItemResult

SHOWN_ITEMS = 10


def findings(comparison: Comparison) -> Iterator[str]:
    """The sentences that sum a comparison up."""
    totals = comparison.totals()
    changed = f"{totals['changed']} of {counted(totals['items'], 'item')} changed"
    if totals["samples"] > totals["items"]:
        changed += f" ({totals['changed_samples']} of {totals['samples']} samples)"
    yield f"{changed}."
    if totals["errors"]:
        yield f"All other figures leave out {counted(totals['errors'], 'item')} that a side failed."
    if kl := totals["kl"]:
        yield (
            f"The KL divergence from A to B is {kl['mean']:.2g} nats a token on average, "
            f"{kl['median']:.2g} at the median and {kl['max']:.2g} at most."
        )
    if not (score := totals["score"]):
        yield "No item has an expected answer, so there are no scores."
        return
    low, high = score["interval"]
    won = counted(totals["won"], "item")
    yield (
        f"A scores {score['a']:.3f} and B {score['b']:.3f}. B won {won} and lost "
        f"{totals['lost']}. The difference is {score['difference']:+.3f}, with a "
        f"{score['confidence']:.0%} interval from {low:+.3f} to {high:+.3f}."
    )
    if score["verdict"] != "unsettled":
        yield f"B is {score['verdict']}, by more than noise."
    elif score["items_needed"]:
        needed = max(score["items_needed"], score["items"] + 1)
        yield f"That is within the noise. About {needed} items would settle such a difference."
    else:
        yield "The scores are equal. Four times the items would at least halve the interval."


def terminal_lines(comparison: Comparison) -> Iterator[str]:
    for side, name, fingerprint in zip(
        "AB", comparison.names, comparison.fingerprints, strict=True
    ):
        yield one_line(f"{side}: {name} ({fingerprint})")
    notable = [item for item in by_interest(comparison) if item.changed or any(item.errors)]
    if notable:
        yield ""
    for item in notable[:SHOWN_ITEMS]:
        yield one_line(f"{outcome_of(item):<8}{item.custom_id[:60]}: {_detail(item)}")
    if len(notable) > SHOWN_ITEMS:
        yield f"... and {len(notable) - SHOWN_ITEMS} more, which --json and --html show"
    yield ""
    yield from findings(comparison)


def by_interest(comparison: Comparison) -> list[ItemResult]:
    """Failures, losses, wins, other changes, and then the rest."""
    order = ["failed", "lost", "won", "changed", "same"]
    return sorted(comparison.results, key=lambda x: (order.index(outcome_of(x)), -abs(x.gain)))


def outcome_of(item: ItemResult) -> str:
    if any(item.errors):
        return "failed"
    if item.gain:
        return "won" if item.gain > 0 else "lost"
    return "changed" if item.changed else "same"


def difference_text(found: Json) -> str:
    def side(name: str, token: Json | None) -> str:
        if not token:
            return f"{name} ends"
        if token["margin"] is None:
            return f"{name} {token['text']!r}"
        bound = "over " if token["margin_is_a_lower_bound"] else ""
        return f"{name} {token['text']!r} (margin {bound}{token['margin']:+.2f})"

    return f"token {found['token']}: {side('A', found['a'])}, {side('B', found['b'])}"


def _detail(item: ItemResult) -> str:
    if any(item.errors):
        return "; ".join(f"{side}: {x}" for side, x in zip("AB", item.errors, strict=True) if x)
    sample = max(item.samples, key=lambda x: (x.scores[0] != x.scores[1], x.changed))
    return difference_text(sample.first_difference) if sample.first_difference else ""
