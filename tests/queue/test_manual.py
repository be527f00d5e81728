import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "queue.md"


def test_the_examples_run(capsys):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL):
        exec(example, names)
    with names["q"] as queue:
        assert "4 completed, 1 failed, 0 left" in capsys.readouterr().out
        assert queue.items(status="mailed")["key"].tolist() == [10]
