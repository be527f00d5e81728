from xml.etree import ElementTree

import pytest

import flownb
from flownb import Parallel, Sequence, step
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.views import graph, graphviz_process, layout
from flownb.views.graphviz_process import NotDrawn
from flownb.views.layout import Edge, lay_out, shape_of
from tests.views.logs import fold, ran

NAMES = ["<script>x</script>", "\"a\" 'b'", "売上の集計", "a\\", "\\N\\l", "a:b", "&amp;", "{a|b}"]


def texts_of(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


def texts(progress):
    return texts_of(graph.svg(progress))


def named(name):
    return fold([Node(name, group=(name,)), Node("z", needs=(name,), labels={name: name})])


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_text_as_a_node_an_edge_and_a_cluster(name):
    assert texts(named(name)).count(name) == 3


@pytest.mark.parametrize("name", NAMES)
def test_graphviz_reads_names_in_exported_dot_as_text(name):
    assert texts_of(graphviz_process.draw(graph.dot(named(name)), "svg")).count(name) == 3


def test_characters_that_xml_forbids_do_not_break_the_picture():
    assert "a  b" in texts(named("a\0\ud800b"))


def test_it_runs_left_to_right_and_clusters_nest():
    nodes = [Node("a", group=("outer",)), Node("b", needs=("a",), group=("outer", "inner"))]
    drawn = lay_out(shape_of(fold(nodes)))
    a, b, boxes = drawn.nodes["a"], drawn.nodes["b"], dict(drawn.clusters)
    assert boxes["outer"].x < a.x < a.x + a.width < boxes["inner"].x < b.x
    assert b.x + b.width < boxes["inner"].x + boxes["inner"].width < drawn.width


def test_edges_pass_through_plain_cells_that_did_not_run():
    def nodes():
        cell = Node("cell", needs=("a",), labels={"a": "df"}, plain=True)
        return ["a", cell, Node("b", needs=("cell",))]

    assert shape_of(fold(nodes())).edges == (Edge("a", "b", "df", True),)
    shown = shape_of(fold(nodes(), ran("cell", 0, 1))).edges
    assert [(edge.tail, edge.head) for edge in shown] == [("a", "cell"), ("cell", "b")]


def test_order_without_data_is_dashed_unless_other_edges_imply_it():
    nodes = ["a", Node("b", needs=("a",)), Node("c", after=("a", "b")), "d"]
    progress = fold(nodes, ev.Waiting(0, "d", ("c",)))
    edges = [(edge.tail, edge.head, edge.data) for edge in shape_of(progress).edges]
    assert edges == [("a", "b", True), ("b", "c", False), ("c", "d", False)]
    assert graph.svg(progress).count("stroke-dasharray") == 2


def test_a_preview_says_what_is_out_of_date():
    events = ev.Ended(0, "a", "reused"), ev.Noted(0, "b", "its code changed")
    shown = texts(fold("abc", *events, preview=True))
    assert shown == ["a", "≡ up to date", "b", "● out of date", "c", "○ not run yet"]


def test_a_change_of_state_needs_no_new_layout():
    assert lay_out(shape_of(fold("ab"))) is lay_out(shape_of(fold("ab", ran("a", 0, 1))))


def test_png():
    assert graph.png(fold("ab")).startswith(b"\x89PNG")


def test_too_large_a_graph_is_refused():
    progress = fold([f"t{i}" for i in range(layout.MAX_NODES + 1)])
    assert "is not drawn" in graph.html(progress)
    for export in (graph.svg, graph.png):
        with pytest.raises(NotDrawn, match="Name some tasks"):
            export(progress)


def test_a_slow_layout_is_given_up_and_the_next_one_works(monkeypatch):
    dense = "digraph {" + " ".join(f"{a}->{b}" for b in range(150) for a in range(b)) + "}"
    with monkeypatch.context() as patch:
        patch.setattr(graphviz_process, "LAYOUT_TIMEOUT", 0.1)
        with pytest.raises(NotDrawn, match=r"over 0\.1 s"):
            graphviz_process.draw(dense, "dot")
    assert b"after" in graphviz_process.draw("digraph { after }", "dot")


def test_the_dot_of_a_graph_too_large_to_draw_has_its_edges():
    chain = [Node(f"t{n}", needs=(f"t{n - 1}",) if n else ()) for n in range(1_500)]
    assert graph.dot(fold(chain)).count("->") == 1_499


def from_the_top(progress, names):
    boxes = lay_out(shape_of(progress)).nodes
    return "".join(sorted(names, key=lambda name: boxes[name].y))


def test_unconnected_parts_are_stacked_in_their_order():
    needs = {"b": "a", "c": "a", "e": "d"}
    progress = fold([Node(name, needs=tuple(needs.get(name, ""))) for name in "abcdef"])
    assert (from_the_top(progress, "adf"), from_the_top(progress, "bce")) == ("adf", "bce")


def test_branches_are_stacked_in_their_order_whether_steps_or_trees():
    a, b, c, d, e, f, g = (step(list, name=name) for name in "abcdefg")
    tree = Parallel(a, Sequence(b, c), d, Parallel(e, f), g)
    assert from_the_top(flownb.run(tree).progress, "abdefg") == "abdefg"
