"""Merges equal triples into one graph, and writes that as Turtle or GraphML."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import BinaryIO
from urllib.parse import quote

from ...core.triples import name_key
from .rows import Row

_NAMESPACE = "urn:litrig:"
#: XML has no way to hold these, not even as references.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(slots=True)
class Edge:
    """A distinct triple, with the number of its rows and the likeliest of them."""

    head: str
    relation: str
    tail: str
    best: Row
    count: int = 0


class MergedGraph:
    """Holds each distinct triple once, in the order of first mention. A node is named by its first spelling.

    Unless names are ``exact``, as they are in code, their letter case, blanks and underscores do not count.
    """

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self._names: dict[str, str] = {}
        self._edges: dict[tuple[str, str, str], Edge] = {}

    @property
    def nodes(self) -> list[str]:
        return list(self._names.values())

    @property
    def edges(self) -> list[Edge]:
        return list(self._edges.values())

    def add(self, row: Row) -> None:
        triple = (self._node(row["head"]), row["relation"], self._node(row["tail"]))
        edge = self._edges.setdefault(triple, Edge(*triple, best=row))
        edge.count += 1
        if row["probability"] > edge.best["probability"]:
            edge.best = row

    def _node(self, name: str) -> str:
        key = name if self.exact else name_key(name)
        return self._names.setdefault(key, name)


def write_turtle(graph: MergedGraph, file: BinaryIO) -> None:
    """Writes each triple plainly, and again as an rdf:Statement that carries its probability and evidence."""
    from rdflib import RDF, RDFS, Graph, Literal, Namespace, URIRef

    # Unlike the default store, this one keeps the triples' order, on which the prefixes that rdflib makes up depend.
    rdf = Graph(store="SimpleMemory")
    for kind in ("entity", "relation", "statement"):
        rdf.bind(kind, f"{_NAMESPACE}{kind}:")
    about = Namespace(_NAMESPACE)
    rdf.bind("litrig", about)

    def labelled(kind: str, name: str) -> URIRef:
        # In code, "a b" and "a_b" are two nodes.
        spelling = name.replace(" ", "_") if kind == "entity" and not graph.exact else name
        iri = about[f"{kind}:{quote(spelling, safe='')}"]
        rdf.add((iri, RDFS.label, Literal(name)))
        return iri

    for number, edge in enumerate(graph.edges, start=1):
        head, tail = labelled("entity", edge.head), labelled("entity", edge.tail)
        relation = labelled("relation", edge.relation)
        rdf.add((head, relation, tail))
        properties = {
            RDF.type: RDF.Statement,
            RDF.subject: head,
            RDF.predicate: relation,
            RDF.object: tail,
            about["probability"]: Literal(Decimal(str(edge.best["probability"]))),
            about["count"]: Literal(edge.count),
            about["evidence"]: Literal(edge.best["evidence"]),
            about["source"]: Literal(edge.best["source"]),
            about["line"]: Literal(edge.best["line"]),
        }
        for name, value in properties.items():
            rdf.add((about[f"statement:s{number}"], name, value))
    rdf.serialize(file, format="turtle", encoding="utf-8")


def write_graphml(graph: MergedGraph, file: BinaryIO) -> None:
    import networkx as nx

    network = nx.MultiDiGraph()
    for name in map(_xml_safe, graph.nodes):
        network.add_node(name, label=name)
    for number, edge in enumerate(graph.edges, start=1):
        network.add_edge(
            _xml_safe(edge.head),
            _xml_safe(edge.tail),
            # The key becomes the edge's id, which other readers need to be unique in the whole file.
            key=f"e{number}",
            label=_xml_safe(edge.relation),
            relation=_xml_safe(edge.relation),
            probability=edge.best["probability"],
            count=edge.count,
            evidence=_xml_safe(edge.best["evidence"]),
            source=_xml_safe(edge.best["source"]),
            line=edge.best["line"],
        )
    # write_graphml would give other bytes where lxml is installed.
    nx.write_graphml_xml(network, file)


def _xml_safe(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], text)
