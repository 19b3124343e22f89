import concurrent.futures
import signal
import threading
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import python, small
from tfagents_lite.serving.export import _draft_in, _publish


def numbered():
    return sorted(path.name for path in Path("out").glob("[0-9]*"))


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def test_versions_appear_only_whole():
    agent, first_seen, done = small("DQN"), {}, threading.Event()

    def poll():
        while not done.wait(0.001):
            for name in numbered():
                first_seen.setdefault(name, files_in(Path("out", name)))

    watcher = threading.Thread(target=poll)
    watcher.start()
    paths = [agent.export("out") for _ in range(2)]
    threading.Timer(0.2, done.set).start()
    watcher.join()
    assert paths == [Path("out/1"), Path("out/2")]
    assert first_seen == {path.name: files_in(path) for path in paths}


def test_exporters_that_race_each_get_a_number_of_their_own():
    def publish(index):
        with _draft_in(Path("out")) as draft:
            (draft / "mark").write_text(str(index))
            return _publish(draft)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(publish, range(64)))
    assert [int((path / "mark").read_text()) for path in paths] == list(range(64))
    assert sorted(int(path.name) for path in paths) == list(range(1, 65))


@pytest.mark.slow
def test_a_killed_exporter_leaves_no_version():
    code = (
        "import os; from tests.helpers.agents import small;"
        "from tfagents_lite.serving import export;"
        "export.write_requests = lambda *_: os.kill(os.getpid(), 9); small('DQN').export('out')"
    )
    assert python("-c", code, check=False).returncode == -signal.SIGKILL
    assert list(Path("out").rglob("saved_model.pb"))
    assert numbered() == []
    assert small("DQN").export("out") == Path("out/1")


@pytest.mark.slow
def test_the_number_is_above_all_that_a_server_would_see_and_pruning_is_on_request():
    agent = small("DQN")
    agent.export("out")
    Path("out/007").mkdir(), Path("out/v99").mkdir()
    assert agent.export("out").name == "8"
    assert numbered() == ["007", "1", "8"]
    agent.export("out", keep=2)
    assert numbered() == ["007", "8", "9"]
    with pytest.raises(tfl.Error, match="itself a version"):
        agent.export("out/9")
