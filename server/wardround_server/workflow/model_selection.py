"""The gate: a student is kept only if it outperforms its teacher on validation data."""

from wardround_server.storage.schema import GateDecision
from wardround_server.workflow.validation import ValidatedModel


def select_model(student: ValidatedModel, teacher: ValidatedModel) -> GateDecision:
    """Compare balanced accuracies, then log-losses, since small validation sets often tie."""
    is_better = (
        student.score is not None
        and teacher.score is not None
        and (student.score, -student.log_loss) > (teacher.score, -teacher.log_loss)
    )
    metric = "in validation log-loss" if student.score == teacher.score else "on validation data"
    return GateDecision(
        kept="student" if is_better else "teacher",
        reason=f"the student {'beat' if is_better else 'did not beat'} the teacher {metric}",
        student_score=student.score,
        teacher_score=teacher.score,
    )


def describe_decision(decision: GateDecision) -> str:
    text = f"kept the {decision.kept}: {decision.reason}"
    if decision.student_score is not None and decision.teacher_score is not None:
        text += f" ({decision.student_score:.1%} to {decision.teacher_score:.1%})"
    return text
