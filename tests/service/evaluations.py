"""An evaluation's end, as its worker leaves it."""

from mixtune.runs.evaluation import PREDICTIONS_FILE, RESULT_FILE, AnsweredRow, EvaluationResult, ModelScores, Score
from mixtune.runs.events import StatusEvent


def finish(site, job_id, text="text"):
    """`text` is in every place where a user's words can be."""
    base = Score(value=0.25, rows=80, interval=(0.16, 0.35))
    tuned = Score(value=0.9, rows=80, interval=(0.83, 0.96), difference=0.65, difference_interval=(0.54, 0.75))
    models = [
        ModelScores(name=name, shots=0, scores={"accuracy": score, text: score}, cut_off=0, seconds=1)
        for name, score in (("tests/model", base), (text, tuned))
    ]
    row = AnsweredRow(
        origin=f"{text}:2", prompt=text, reference=text, answers={"tests/model": "a\u2028b", text: text}, repeat=False
    )
    sizes = {"rows": 80, "rows_available": 3080, "seed": 42, "repeated_rows": 0, "max_tokens": 20}
    result = EvaluationResult(**sizes, models=models, notes=[text], examples=[row])
    (site.run(job_id).location / RESULT_FILE).write_bytes(result.model_dump_json().encode())
    (site.run(job_id).location / PREDICTIONS_FILE).write_bytes(AnsweredRow.lines([row]))
    site.write(job_id, StatusEvent(status="succeeded"))
    site.end(job_id, "SUCCEEDED", 0)
    return result
