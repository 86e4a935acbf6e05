"""A classifier's confusion matrix, drawn for the report."""

from collections.abc import Iterator, Mapping
from html import escape

from cloud_agents.scores.classification import Confusion

CELL, LETTER, LONGEST, MOST_LABELS = 26, 6.5, 28, 100


def matrix(rows: Mapping[str, Mapping[str, int]]) -> str:
    """Draw a row for each true label. Of very many labels, those with the lowest F1 are drawn."""
    if not rows:
        return ""
    pairs = (
        (true, given) for true, row in rows.items() for given, n in row.items() for _ in range(n)
    )
    classes = Confusion(pairs).classes()
    labels = sorted(sorted(classes, key=lambda label: classes[label]["f1"])[:MOST_LABELS])
    names = [escape(each if len(each) <= LONGEST else each[: LONGEST - 1] + "…") for each in labels]
    margin = round(LETTER * min(LONGEST, max(map(len, labels)))) + 10
    end = margin + CELL * len(labels)

    def shapes() -> Iterator[str]:
        yield f'<text x="{end + 8}" y="{margin - 6}">F1</text>'
        for index, (label, name) in enumerate(zip(labels, names, strict=True)):
            top, middle = margin + CELL * index, margin + CELL * index + CELL // 2 + 4
            yield f'<text x="{margin - 6}" y="{middle}" text-anchor="end">{name}</text>'
            yield f'<text transform="translate({middle} {margin - 6}) rotate(-90)">{name}</text>'
            yield f'<text x="{end + 8}" y="{middle}">{classes[label]["f1"]:.2f}</text>'
            yield f'<path class="grid" d="M{margin} {top}H{end}M{top} {margin}V{end}"/>'
            for given, count in rows.get(label, {}).items():
                if given in labels:
                    share = count / classes[label]["support"]
                    yield _cell(
                        label, given, count, share, margin + CELL * labels.index(given), top
                    )

    size = f'width="{end + 40}" height="{end + 2}"'
    some = (
        f" These are the {len(labels)} weakest of {len(classes):,}."
        if classes.keys() - labels
        else ""
    )
    return f"""<h2>Confusions</h2>
<p class="quiet">Each row is a true label, and each column the one that the model gave.{some}</p>
<div class="wide"><svg id="confusions" {size}>{"".join(shapes())}</svg></div>"""


def _cell(true: str, given: str, count: int, share: float, left: int, top: int) -> str:
    return (
        f"<g><title>{escape(true)} as {escape(given)}: {count:,}</title>"
        f'<rect class="{"s2" if true == given else "s3"}" opacity="{0.15 + 0.5 * share:.2f}" '
        f'x="{left}" y="{top}" width="{CELL}" height="{CELL}"/><text class="count" '
        f'x="{left + CELL // 2}" y="{top + CELL // 2 + 4}">{count}</text></g>'
    )
