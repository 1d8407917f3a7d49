from mixtune.runs.events import StatusEvent


def test_the_report_is_served_without_the_power_to_run_or_fetch_anything(site, http):
    job = site.start()
    assert http.get(f"/v1/jobs/{job}/report").status_code == 409
    site.succeed(job)
    assert http.get(f"/v1/jobs/{job}/report").status_code == 404
    site.run(job).report_file.write_bytes("<p>Größe</p>".encode())
    response = http.get(f"/v1/jobs/{job}/report")
    assert (response.text, response.headers["content-type"]) == ("<p>Größe</p>", "text/html; charset=utf-8")
    assert response.headers["content-security-policy"].startswith("sandbox; default-src 'none'")


def test_a_missed_budget_is_in_the_status_of_the_job_that_succeeded(site, http):
    job = site.start()
    site.write(job, StatusEvent(status="succeeded", reason="The forgetting budget of 1% was missed."))
    site.end(job, "SUCCEEDED", 0)
    shown = http.get(f"/v1/jobs/{job}").json()
    assert (shown["status"], shown["reason"]) == ("succeeded", "The forgetting budget of 1% was missed.")
