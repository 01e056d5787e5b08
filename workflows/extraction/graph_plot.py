"""Draws the best-connected part of a graph."""

import heapq
import math
import textwrap
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.messages import counted, printable
from ..outputs import save_figure
from .merged_graph import Edge, MergedGraph

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.text import Text
    from networkx import Graph

MAX_EDGES = 30
#: More than this would crowd the labels around a node.
_MAX_EDGES_AT_A_NODE = 8
_MAX_CANDIDATES = 10_000
_LAYOUT_ATTEMPTS = 20
#: Across and down. An edge across needs room for two halves of a name and for its own label.
_INCHES_PER_EDGE = np.array([2.4, 1.5])
#: Between the graph's parts, in lengths of an edge.
_GAP = 0.7

Positions = dict[str, np.ndarray]


def plot_graph(graph: MergedGraph, path: Path) -> None:
    from matplotlib.figure import Figure

    edges = best_connected(graph.edges)
    positions = _layout(edges)
    points = list(positions.values()) or [np.zeros(2)]
    low, high = np.min(points, axis=0) - _GAP / 2, np.max(points, axis=0) + _GAP / 2
    figure = Figure(figsize=tuple((high - low) * _INCHES_PER_EDGE + (0, 0.4)), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.set_axis_off()
    part = f"The best-connected {len(edges)} of " if len(edges) < len(graph.edges) else ""
    axes.set_title(part + counted(len(graph.edges), "triple"), loc="left")

    box = {"boxstyle": "round,pad=0.35", "facecolor": "#e3eefa", "edgecolor": "C0"}
    nodes = {
        name: axes.text(x, y, _label(name), ha="center", va="center", size=9, bbox=box, parse_math=False)
        for name, (x, y) in positions.items()
    }
    between: defaultdict[frozenset[str], list[Edge]] = defaultdict(list)
    for edge in edges:
        between[frozenset((edge.head, edge.tail))].append(edge)
    for parallel in between.values():
        _draw_edges(axes, parallel, nodes)
    save_figure(figure, path)


def best_connected(edges: list[Edge]) -> list[Edge]:
    """Returns at most MAX_EDGES edges. They grow from the busiest nodes, and stay connected while they can."""
    if len(edges) <= MAX_EDGES:
        return edges
    degree = Counter(name for edge in edges for name in (edge.head, edge.tail))

    def rank(edge: Edge) -> tuple[bool, int, float]:
        return edge.head != edge.tail, degree[edge.head] * degree[edge.tail], edge.best["probability"]

    candidates = heapq.nlargest(_MAX_CANDIDATES, edges, key=rank)
    chosen: list[Edge] = []
    drawn: Counter[str] = Counter()
    while candidates and len(chosen) < MAX_EDGES:
        edge = next((edge for edge in candidates if drawn[edge.head] or drawn[edge.tail]), candidates[0])
        chosen.append(edge)
        drawn.update((edge.head, edge.tail))
        candidates = [
            other
            for other in candidates
            if other is not edge and max(drawn[other.head], drawn[other.tail]) < _MAX_EDGES_AT_A_NODE
        ]
    return chosen


def _layout(edges: list[Edge]) -> Positions:
    """Lays out each connected part by itself, since springs would drive them far apart, and sets them in rows."""
    import networkx as nx

    network = nx.Graph([(edge.head, edge.tail) for edge in edges])
    network.remove_edges_from(list(nx.selfloop_edges(network)))
    row_width = 1.2 * math.sqrt(len(network))
    positions: Positions = {}
    left = top = row_height = 0.0
    for members in sorted(nx.connected_components(network), key=len, reverse=True):
        # A subgraph view would take its order from the set, which differs between processes.
        part = network.copy()
        part.remove_nodes_from(set(network) - members)
        placed = _spread(part)
        width, height = np.max(list(placed.values()), axis=0) + _GAP
        if left and left + width > row_width:
            left, top, row_height = 0.0, top + row_height, 0.0
        positions |= {name: np.array([left + x, -top - y]) for name, (x, y) in placed.items()}
        left += width
        row_height = max(row_height, height)
    return positions


def _spread(part: "Graph") -> Positions:
    """Returns the roomiest of several spring layouts. It begins at 0, and its median edge has the length 1."""
    import networkx as nx

    if not part.edges:
        return {name: np.zeros(2) for name in part}

    def attempt(seed: int) -> Positions:
        found = nx.spring_layout(part, iterations=100, seed=seed)
        corner = np.min(list(found.values()), axis=0)
        length = np.median([math.dist(found[one], found[other]) for one, other in part.edges])
        return {name: (point - corner) / length for name, point in found.items()}

    def room(positions: Positions) -> float:
        labels = [*positions.values(), *((positions[one] + positions[other]) / 2 for one, other in part.edges)]
        # A label is wider than it is high.
        return min(math.hypot(*(one - other) * (0.5, 1)) for one, other in combinations(labels, 2))

    return max(map(attempt, range(_LAYOUT_ATTEMPTS)), key=room)


def _draw_edges(axes: "Axes", edges: list[Edge], nodes: dict[str, "Text"]) -> None:
    """Draws the edges between two nodes: one arrow for each direction, with its relations."""
    relations: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for edge in edges:
        relations[edge.head, edge.tail].append(_label(edge.relation))
    bend = 0.2 if len(relations) > 1 else 0.0
    for (head, tail), names in relations.items():
        start, end = np.array(nodes[head].get_position()), np.array(nodes[tail].get_position())
        style: dict[str, Any] = {"size": 8, "color": "#8a3b00", "ha": "center", "parse_math": False}
        if head == tail:
            text = "\n".join(f"\u21ba {name}" for name in names)
            axes.annotate(text, (0.5, 1), (0, 6), xycoords=nodes[head], textcoords="offset points", **style)
            continue
        arrow = {
            "arrowstyle": "-|>",
            "color": "gray",
            "connectionstyle": f"arc3,rad={bend}",
            "patchA": nodes[head].get_bbox_patch(),
            "patchB": nodes[tail].get_bbox_patch(),
        }
        # A node's box has its size only once it is drawn, so the arrows that end at it come later.
        axes.annotate("", tuple(end), tuple(start), arrowprops=arrow, zorder=4)
        # The arrow bends on the page, where the two axes have different scales.
        dx, dy = (end - start) * _INCHES_PER_EDGE
        across = np.array([dy, -dx]) / _INCHES_PER_EDGE
        x, y = (start + end) / 2 + bend / 2 * across
        if bend and abs(dy) > abs(dx):
            style["ha"] = "left" if dy > 0 else "right"  # or the labels of the two arrows would overlap
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(x, y, "\n".join(names), va="center", bbox=backing, zorder=5, **style)


def _label(name: str) -> str:
    return textwrap.fill(printable(name), width=18, max_lines=3, placeholder="\u2026")
