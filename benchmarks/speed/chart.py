"""The speed benchmark's bar chart."""

from html import escape

_LEFT, _WIDTH, _ROW = 100, 470, 52


def bar_chart(speeds: dict[str, tuple[float, float, float]]) -> str:
    """An SVG from each workload's tokens per second in meshtune and in TRL, and their ratio."""
    fastest = max(max(ours, theirs) for ours, theirs, _ in speeds.values())
    parts = ['<text x="10" y="24" font-weight="bold">Real tokens per second</text>']
    for row, (name, (ours, theirs, ratio)) in enumerate(speeds.items()):
        top = 42 + row * _ROW
        parts.append(f'<text x="10" y="{top + 24}">{escape(name)}</text>')
        bars = (ours, "#1f6feb", f"meshtune {ours:,.0f} ({ratio:.1f}x)"), (theirs, "#9aa4b2", f"TRL {theirs:,.0f}")
        for line, (speed, colour, label) in enumerate(bars):
            y, width = top + 20 * line, _WIDTH * speed / fastest
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + width + 6:.1f}" y="{y + 14}">{label}</text>')
    size = f'width="760" height="{42 + _ROW * len(speeds)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
