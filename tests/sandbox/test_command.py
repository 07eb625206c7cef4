from signal import SIGCHLD, SIGCONT, SIGINT, SIGTSTP

from dsh_egress.sandbox.command import to_pass_on


def test_stop_is_passed_on_unless_a_continue_came_with_it():
    assert to_pass_on(bytes([SIGTSTP, SIGCHLD, SIGINT])) == bytes([SIGTSTP, SIGINT])
    assert to_pass_on(bytes([SIGCONT, SIGTSTP])) == bytes([SIGCONT])
