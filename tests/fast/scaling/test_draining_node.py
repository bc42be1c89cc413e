from serve_app.policy.pool import Fit, Host, Model, Node, Snapshot, Worker
from serve_app.policy.pool.decide import decide


def decision_for(*more_hosts, model_group="l4"):
    worker = Worker(id="w", model="chat", state="awake", since_s=0)
    return decide(
        Snapshot(
            now_s=0,
            models=[Model(name="chat", fits=[Fit(model_group, 1.0, 0.0)], wanted=1, min_replicas=1)],
            hosts=[Host(id="old", group="l4", workers=[worker], leaving=True), *more_hosts],
            groups={"l4": 1, model_group: 1},
            nodes={"": Node()},
            elastic=True,
        )
    )


def test_a_replica_on_a_draining_node_serves_on_while_another_host_is_ordered():
    decision = decision_for()

    assert (decision.actions, decision.hosts["l4"]) == ([], 2)


def test_its_replacement_starts_first_when_that_host_comes():
    actions = decision_for(Host(id="new", group="l4")).actions

    assert [(action.kind, action.host) for action in actions] == [("start", "new")]


def test_a_replica_still_gives_its_gpu_to_a_host_of_its_models_new_group():
    assert [action.kind for action in decision_for(model_group="other").actions] == ["drain"]
