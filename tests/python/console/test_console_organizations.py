"""An operator learns nothing about another organization, not even a count or whether a conversation existed."""

import re

from console import CONSOLE, Organization
from harness import ENABLED


def test_counts_and_errors_show_nothing_of_another_organization(start_daemon):
    daemon = start_daemon(ENABLED, *CONSOLE)
    with Organization(daemon) as ours, Organization(daemon) as theirs:
        ours.open("ours")
        operator, token = ours.visitor("operator"), ours.token("operator", "auditor")
        seen_before = daemon.json("audit verify", token=token)
        for name in ("live", "other", "deleted"):
            session = theirs.open(name)
        session.delete()

        assert [int(daemon.json("images list", token=it)[0]["session_count"]) for it in (token, None)] == [1, 3]
        assert int(daemon.json("images show host", token=token)["session_count"]) == 1
        assert re.findall(r'"Workspaces">(\d+)', operator.get("/images").text) == ["1"]

        own = daemon.json("audit list", token=token)
        assert daemon.json("audit verify", token=token) == seen_before and int(seen_before["entry_count"]) == len(own)
        assert f"All {len(own)} entries verify" in operator.get("/audit?verify=true").text
        daemon.cli(f"audit verify --head {seen_before['head']}", token=token)

        csrf = operator.csrf()
        for name in ("live", "deleted", "never"):
            query = f"?org={theirs.name}&conversation={name}"
            posted = [operator.post(f"/session/{action}{query}", csrf=csrf) for action in ("reset", "delete")]
            assert [answer.status for answer in (operator.get(f"/session{query}"), *posted)] == [404] * 3
