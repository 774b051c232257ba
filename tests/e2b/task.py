"""One task for an agent framework, in which the approver allows a command and rejects another."""

APPROVED = "echo $((6 * 7)) | tee answer.txt"
REJECTED = "rm answer.txt"
REASON = "The answer is still needed"


def objection(line):
    return REASON if line == REJECTED else None


def check_what_the_model_saw(requests):
    first, second = (str(message["content"]) for message in requests[-1]["messages"] if message["role"] == "tool")
    assert "42" in first and REASON in second
