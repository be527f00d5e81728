"""A secret, however it is given and shown, is in no byte that flownb writes."""

import os
import pty
import sqlite3
import stat
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.command import LOAD, flownb, notebook, states
from tests.kernel.driver import Kernel

MARK = "Zq7xMARKED"
SHOW = """
import base64, json, urllib.parse, pandas as pd
def show(secret):
    print(secret, repr(secret), json.dumps(secret), urllib.parse.quote_plus(secret), secret[:40])
    print(base64.b64encode(f"user:{secret}".encode()), pd.Series([secret]))
    display(pd.DataFrame({"a": ["a row that has, near its end, " + secret]}))
    return [secret, urllib.parse.quote(secret), pd.Series([secret] * 9000)]
"""


def secret(number):
    return f"{number}{MARK}/p@ss word&<{'é' * 3}>{MARK * 5}{number}\n{number}{MARK}'s line {number}"


def written(*more):
    """With the logs unpacked, as compression is no protection."""
    files = [path for path in Path(".flownb").rglob("*") if path.is_file()]
    data = b"".join(Path(path).read_bytes() for path in [*files, *more])
    with closing(sqlite3.connect(".flownb/results.db")) as db:
        return data + b"".join(
            zlib.decompress(log) for (log,) in db.execute("select events from logs")
        )


def is_clean(data):
    # The others are its three spellings in base64.
    return not any(
        mark in data for mark in (MARK.encode(), b"WnE3eE1BUktF", b"cTd4TUFSS0VE", b"N3hNQVJLRUR")
    )


@pytest.mark.parametrize("lane", ["thread", "process"])
def test_from_the_environment_a_file_and_a_parameter(lane, monkeypatch):
    for number, name in enumerate(["DB_PWD", "OPENAI_KEY_2", "API_TOKEN"]):
        monkeypatch.setenv(name, secret(number))
    monkeypatch.setenv("WEBHOOK_SECRET_URL", f"https://example.org/hooks/{MARK}-3")
    Path("prod.env").write_text(f'HOST=db\nexport MAIL_PASS="{secret(4)}"\n')
    Path(".env").write_text(f"SHOP_SECRET=5-{MARK}  # a remark\n")
    notebook(
        LOAD + SHOW + "from dotenv import dotenv_values, load_dotenv",
        ("password = ''", "parameters"),
        "load_dotenv('.env')\nprint(os.environ['SHOP_SECRET'])\nshow(password)[0]",
        "%%task config\nconfig = dotenv_values('prod.env')\nshow(config['MAIL_PASS'])",
        "names = ['DB_PWD', 'OPENAI_KEY_2', 'API_TOKEN', 'WEBHOOK_SECRET_URL', 'SHOP_SECRET']",
        "%%task shown --each name in names\nshow(os.environ[name])",
        "%%task given\ngiven = show(password)",
        "%%task failed --optional\nraise ValueError(password, config)",
        "assert given[0] == password and shown[0][0] == os.environ['DB_PWD']",
    )
    job = ["run", "nb.ipynb", "-p", f"password={secret(6)}", "--on", lane]
    done = flownb(*job, "--report", "report.html", "--output", "out.ipynb")
    assert "[DB_PWD]" in done.stdout
    assert is_clean(written("report.html", "out.ipynb") + (done.stdout + done.stderr).encode())
    assert stat.S_IMODE(os.stat("report.html").st_mode) == 0o600
    assert states(*job)["given"] == "reused"


def test_from_getpass_in_a_kernel(folder):
    with closing(Kernel(folder, plain=True)) as kernel:
        kernel.execute("from getpass import getpass")
        kernel.execute(LOAD + SHOW)
        request = kernel.send("typed = getpass()")
        kernel.client.get_stdin_msg(timeout=60)
        kernel.client.input(secret(1))
        kernel.collect(request)
        kernel.execute("%%task shown\nshown = show(typed)")
        kernel.execute("%flow run")
        assert kernel.execute("shown[0] == typed").value == "True"
    assert b"[password]" in written() and is_clean(written())


def test_from_getpass_in_a_terminal():
    Path("job.py").write_text(
        f"from getpass import getpass\nimport flownb\ndisplay = print{SHOW}typed = getpass()\n"
        "flow = flownb.Flow()\nflow.task(lambda: show(typed), name='shown')\nflow.run()"
    )
    ours, theirs = pty.openpty()
    options = {"stdin": theirs, "stderr": theirs, "start_new_session": True}
    with subprocess.Popen([sys.executable, "job.py"], **options) as process:
        assert b"Password" in os.read(ours, 100)
        os.write(ours, secret(1).encode().partition(b"\n")[0] + b"\n")
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0 and is_clean(written())


def test_a_variable_is_no_secret_by_its_name_alone():
    names = f"secret_word, api_key = 'python', 'sk-12345-{MARK}'"
    notebook(LOAD + f"\n{names}", "%%task game\nprint(secret_word, api_key)")
    assert "python [api_key]" in flownb("run", "nb.ipynb").stdout


def test_a_result_with_a_common_password_is_stored_under_it(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    notebook(LOAD, "%%task word\nword = 'POSTGRES'.lower()", "assert word == 'POSTGRES'.lower()")
    assert [states("run", "nb.ipynb")["word"] for _ in range(2)] == ["done", "reused"]
    assert b"postgres" not in written()
    monkeypatch.setenv("POSTGRES_PASSWORD", "another one")
    assert "encrypted under the secret POSTGRES_PASSWORD" in flownb("why", "nb.ipynb").stdout
    assert states("run", "nb.ipynb")["word"] == "done"


@pytest.mark.parametrize(
    ("code", "is_known"),
    [
        (f"dict(password='{MARK}')", True),
        (f"len('Bearer sk-{MARK}-12345')", True),
        (f"len('{MARK}')", False),
    ],
)
def test_a_literal_that_was_removed(code, is_known):
    notebook(LOAD, f"%%task size\nsize = {code} and 1")
    flownb("run", "nb.ipynb")
    notebook(LOAD, "%%task size\nsize = 1")
    why = flownb("why", "nb.ipynb").stdout
    assert "+size = 1" in why and (MARK not in why) == is_known
    flownb("clean")
    assert is_clean(written())
