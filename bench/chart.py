"""Draws docs/speedup.svg from the GPU tables of docs/performance.md, and prints the summary that the README quotes."""

import statistics
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WIDTH, ROW_HEIGHT, TOP, BARS_LEFT, LONGEST_BAR = 720, 20, 56, 260, 400


@dataclass(frozen=True)
class Case:
    network: str
    batch: str
    speed_up: float


def read_cases(page: str) -> list[Case]:
    """The rows of the page's tables of GPU latency in FP16. An empty name repeats the one above."""
    cases: list[Case] = []
    for table in (part for part in page.split("\n\n") if part.startswith("| FP16 | Batch |")):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows:
            cell = dict(zip(header, row, strict=True))
            speed_up = float(cell["PyTorch, ms"]) / float(cell["ms"])
            cases.append(Case(row[0] or cases[-1].network, cell["Batch"], speed_up))
    return cases


def summary(cases: list[Case]) -> str:
    ratios = [case.speed_up for case in cases]
    mean = statistics.geometric_mean(ratios)
    return f"{min(ratios):.1f} to {max(ratios):.1f} times (geometric mean {mean:.1f}, over {len(cases)} cases)"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(cases: list[Case]) -> str:
    scale = LONGEST_BAR / max(case.speed_up for case in cases)
    bottom, parity = TOP + ROW_HEIGHT * len(cases), BARS_LEFT + scale
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 32}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(16, 22, "Speed-up over the faster of eager PyTorch and torch.compile, in FP16"),
        text(BARS_LEFT - 10, TOP - 8, "Batch", "end"),
    ]
    for index, case in enumerate(cases):
        top, length = TOP + index * ROW_HEIGHT, case.speed_up * scale
        if index == 0 or case.network != cases[index - 1].network:
            parts.append(text(16, top + 12, case.network))
        parts.append(text(BARS_LEFT - 10, top + 12, case.batch, "end"))
        parts.append(f'<rect x="{BARS_LEFT}" y="{top}" width="{length:.0f}" height="15" fill="#d9772b"/>')
        parts.append(text(BARS_LEFT + length + 6, top + 12, f"{case.speed_up:.1f}x"))
    parts.append(f'<path d="M{parity:.0f} {TOP - 6}V{bottom + 4}" stroke="#222" stroke-dasharray="3 3"/>')
    parts.append(text(parity, bottom + 20, "PyTorch", "middle"))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    measured = read_cases((DOCS / "performance.md").read_text())
    (DOCS / "speedup.svg").write_text(draw(measured))
    print(summary(measured))
