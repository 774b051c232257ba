"""What was released still works: its state on PostgreSQL, and the JSON of its commands for clusters."""

import pytest
from released import surface
from released.api import connect
from released.checks import StateChecks
from released.formats import FORMATS

pytestmark = pytest.mark.parametrize("kept", FORMATS, ids=str)


class TestState(StateChecks):
    @pytest.fixture
    def answers(self, kept):
        return kept.answers("postgres")

    @pytest.fixture
    def api(self, kept, answers, new_cluster):
        cluster = new_cluster(kept.config)
        node = cluster.add()
        kept.fill(cluster)
        kept.unpack("postgres", node.directory)
        node.start()
        with connect(kept.protos, node.addr, answers["secrets"]) as api:
            yield api


def test_every_json_field_still_exists(kept, new_cluster):
    present = surface.cluster_json_fields(new_cluster().add())
    assert surface.missing(kept.read("postgres/json-fields.json"), present) == {}
