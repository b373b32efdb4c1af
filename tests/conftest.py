import signal
import sys
from contextlib import closing

import pytest
from hypothesis import settings

from support.samples import write_classes
from wardround import cli
from wardround_client.readers import read_cases
from wardround_client.readers.file_index import FileIndex
from wardround_client.readers.options import ReaderOptions

# A job started in the background inherits an ignored SIGINT, and so would its subprocesses.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Read-only class directories a, b, c and d, each under train, val and test."""
    return write_classes(tmp_path_factory.mktemp("images"), "abcd")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """A function that runs the CLI in this process and returns (exit status, all output)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["wardround", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        output, code = "".join(capsys.readouterr()), exit_info.value.code
        return (1, output + code) if isinstance(code, str) else (code, output)

    return run_command


@pytest.fixture
def every_epoch_saved(monkeypatch):
    monkeypatch.setattr("wardround_client.learning.checkpoints.should_save", lambda *_: True)


@pytest.fixture
def federation(tmp_path):
    from support.federation import Federation  # test_gpu.py must run without Flower.

    with closing(Federation(tmp_path)) as instance:
        yield instance


@pytest.fixture
def read(tmp_path):
    def read_test_cases(path, **options):
        file_index = FileIndex(tmp_path / "fingerprints.json")
        return read_cases(path, file_index, ReaderOptions(**options)).cases

    return read_test_cases


@pytest.fixture
def hospitals(tmp_path):
    from support.in_process_federation import InProcessFederation

    return InProcessFederation(tmp_path)


@pytest.fixture
def intercept(monkeypatch):
    """Return a function that routes every command through `forward_message(payload, deliver)`."""
    from wardround.simulation.in_process_transport import InProcessTransport

    original_exchange = InProcessTransport.exchange

    def install(forward_message):
        def exchange(self, site, payload, stop):
            return forward_message(payload, lambda sent: original_exchange(self, site, sent, stop))

        monkeypatch.setattr(InProcessTransport, "exchange", exchange)

    return install
