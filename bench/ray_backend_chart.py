"""Draws the chart of docs/backends.md: all-reduce time against size, on logarithmic axes."""

import math

Figures = dict[str, dict[str, float]]  # seconds, by size in bytes and then by contender

_LINES = {  # label, colour, dashes
    "ray": ("ray", "#0072b2", "none"),
    "gloo": ("Gloo", "#d55e00", "7 3"),
    "through Ray": ("ray, through Ray", "#888888", "3 3"),
}
_DECADES = ["1 µs", "10 µs", "100 µs", "1 ms", "10 ms", "100 ms", "1 s"]
_TICKS = [4, 256, 4 << 10, 256 << 10, 4 << 20, 64 << 20]
_PANEL, _LEFT, _WIDTH, _BOTTOM, _DECADE = 420, 64, 320, 300, 42


def size_name(size: int) -> str:
    unit = min(2, (size.bit_length() - 1) // 10)
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def draw(panels: dict[str, Figures]) -> str:
    box = f'viewBox="0 0 {_PANEL * len(panels)} 336" font-family="sans-serif" font-size="12"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {box}>']
    parts.append('<rect width="100%" height="100%" fill="white"/>')
    for number, (title, figures) in enumerate(panels.items()):
        shift = f'<g transform="translate({number * _PANEL + _LEFT})">'
        parts += [shift, *_panel(title, figures), "</g>"]
    return "\n".join([*parts, "</svg>", ""])


def _panel(title: str, figures: Figures) -> list[str]:
    parts = [f'<text y="26" font-weight="bold">All-reduce, {title} (lower is better)</text>']
    for decade, label in enumerate(_DECADES):
        y = _BOTTOM - decade * _DECADE
        parts.append(f'<path d="M0 {y}H{_WIDTH}" stroke="#e4e4e4"/>')
        parts.append(f'<text x="-8" y="{y + 4}" text-anchor="end">{label}</text>')
    for size in _TICKS:
        place = f'x="{_x(size):.0f}" y="{_BOTTOM + 20}" text-anchor="middle"'
        parts.append(f"<text {place}>{size_name(size)}</text>")
    sizes = {int(size): times for size, times in figures.items() if size.isdigit()}
    for row, name in enumerate(sizes[min(sizes)]):
        label, colour, dashes = _LINES[name]
        pen = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        points = " ".join(f"{_x(size):.0f},{_y(times[name]):.0f}" for size, times in sizes.items())
        parts.append(f'<polyline points="{points}" {pen}/>')
        parts.append(f'<path d="M10 {60 + 16 * row}h24" {pen}/>')
        parts.append(f'<text x="40" y="{64 + 16 * row}">{label}</text>')
    return parts


def _x(size: int) -> float:
    return _WIDTH * math.log(size / _TICKS[0]) / math.log(_TICKS[-1] / _TICKS[0])


def _y(seconds: float) -> float:
    return _BOTTOM - _DECADE * math.log10(max(seconds * 1e6, 1))
