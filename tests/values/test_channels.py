import os
import socket
import subprocess
import sys

from flownb.tracing.channels import open_channels


def test_a_helper_process_is_no_way_out():
    before, pipe = open_channels(), subprocess.PIPE
    one, other = socket.socketpair()
    helper = subprocess.Popen([sys.executable, "-c", "input()"], stdin=pipe, stderr=pipe)
    with one, other, helper, open(os.devnull):
        assert open_channels() <= before


def test_a_connection_counts_for_the_side_that_made_it():
    with socket.create_server(("127.0.0.1", 0)) as server:
        before = open_channels()
        with socket.create_connection(server.getsockname()):
            connected = open_channels()
            with server.accept()[0]:
                assert open_channels() <= connected
    assert connected - before


def test_a_connection_to_a_path_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("server")
        server.listen()
        before = open_channels()
        client.connect("server")
        assert open_channels() - before
