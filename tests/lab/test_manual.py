import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "teaching.md"


def test_its_examples_run_and_its_links_lead_somewhere():
    text = MANUAL.read_text(encoding="utf-8")
    space = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, space)
    assert space["found"].complete
    links = re.findall(r"\]\(([^#].*?)\)", text)
    assert len(links) >= 7 and all((MANUAL.parent / link).exists() for link in links)
