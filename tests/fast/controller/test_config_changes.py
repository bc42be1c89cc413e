"""What `forebay apply` says of two configs, and what it may not change."""

import pytest

from serve_app.controller.changes import changes, needing_a_login
from serve_app.controller.release import Release
from serve_app.core.changes import Change


def release(*models, live=None, jobs=None, gateway=None, **application):
    deployments = [{"name": "Gateway", "user_config": live or {}, **(gateway or {})}]
    args = {"models": list(models or [{"model": "a"}]), "jobs": jobs or {}}
    return Release({"args": args, "deployments": deployments, **application})


def test_each_change_is_named_with_what_it_restarts():
    old = release({"model": "a"}, {"model": "b"}, {"model": "c"}, {"model": "same"})
    new = release(
        {"model": "a", "vllm": {"dtype": "float16"}},
        {"model": "b", "aliases": ["bee"]},
        {"model": "d"},
        {"model": "same", "slots": None},
        live={"scaling": {"a": {"max_replicas": 4}, "d": {"min_replicas": 0}, "same": {"min_replicas": 1}}},
        jobs={"max_jobs": 5},
    )

    assert changes(old, old) == []
    assert changes(old, new) == [
        Change("model c", "removed"),
        Change("model a", "restarts", ["vllm.dtype"]),
        Change("model b", "in place", ["aliases"]),
        Change("model d", "added"),
        Change("gateways", "restarts", ["jobs.max_jobs"]),
        Change("live settings", "in place", ["scaling.a.max_replicas"]),
    ]


@pytest.mark.parametrize(
    ("new", "name"),
    [
        (release(runtime_env={"pip": ["anything"]}), "runtime_env"),
        (release(gateway={"ray_actor_options": {"runtime_env": {}}}), "Gateway.ray_actor_options"),
        (release(live={"http": {"access_log": "/some/file"}}), "http.access_log"),
        (release(jobs={"path": "/some/file"}), "jobs.path"),
        (release({"model": "a", "vllm": {"trust_remote_code": True}}), "a: trust_remote_code"),
        (release({"model": "new", "chat_template": "/some/file"}), "new: chat_template"),
        (release({"model": "a", "vllm": {"worker_cls": "word"}}), "a: vllm.worker_cls"),
        (
            release({"model": "a", "gpu": ["L4", {"type": "T4", "vllm": {"worker_cls": "word"}}]}),
            "a: vllm.worker_cls",
        ),
        (release({"model": "a", "shared_cache": "/some/folder"}), "a: shared_cache"),
        (release({"model": "a", "vllm": {"new_option": [{"x": "a.b:C"}]}}), "a: vllm.new_option.0.x"),
    ],
)
def test_code_and_files_change_only_with_a_login_but_may_stay(new, name):
    assert needing_a_login(release(), new) == [name]
    assert needing_a_login(new, new) == []


def test_trust_in_a_models_code_does_not_pass_to_another_under_its_name():
    trusted = {"model": "acme/a", "name": "a", "trust_remote_code": True}

    assert needing_a_login(release(trusted), release(trusted | {"slots": 4})) == []
    assert needing_a_login(release(trusted), release(trusted | {"model": "other/a"})) == [
        "a: trust_remote_code"
    ]


def test_usual_settings_need_no_login():
    vllm = {
        "dtype": "float16",
        "gpu_memory_utilization": 0.8,
        "speculative_config": {"model": "acme/draft-0.5B"},
    }
    new = release(
        {"model": "s3://acme/b", "chat_template": "{{ messages }}", "vllm": vllm}, gateway={"num_replicas": 2}
    )

    assert needing_a_login(release(), new) == []
