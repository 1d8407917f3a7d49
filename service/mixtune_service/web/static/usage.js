// What each team and job has used, beside the limits.

import { get, keepFresh } from "./api.js";
import { byId, el, fill, say, table } from "./dom.js";
import * as format from "./format.js";
import { badge } from "./status.js";

const MONTHS = 12;
const figures = (...headings) => headings.filter(Boolean).map((heading) => el("th.figure", heading));

function meter(used, limit, shown, label) {
  if (limit == null) return el("td.figure", shown(used));
  const bar = el(used >= 0.9 * limit ? "progress.full" : "progress", { value: limit ? used / limit : 1, "aria-label": label });
  return el("td.figure", el("strong", shown(used)), el("span.quiet", ` of ${shown(limit)}`), bar);
}

async function refresh() {
  const month = byId("month").value;
  const usage = await get(`/v1/usage?month=${month}`);
  if (month !== byId("month").value) return refresh();
  const isPriced = usage.teams.some((team) => team.cost != null);
  const [costHeading, cost] = [isPriced && `Cost (${usage.currency})`, (value) => isPriced && el("td.figure", format.money(value))];
  const teamRow = ({ team, gpu_hours, gpus, disk_bytes, limits, cost: spent }) => [
    el("th", { scope: "row" }, el("strong", team)),
    meter(gpu_hours, limits.gpu_hours, format.hours, "GPU hours"),
    cost(spent),
    meter(gpus, limits.gpus, format.count, "GPUs"),
    meter(disk_bytes, limits.disk_bytes, format.bytes, "Disk"),
    el("td.figure", limits.priority ?? el("span.quiet", "any")),
  ];
  const jobRow = (job) => [
    el("td", job.status ? el("a.job-name", { href: `/jobs/${encodeURIComponent(job.id)}` }, job.name ?? job.id) : (job.name ?? job.id), el("p.hint", format.listed(job.team, job.created_by !== job.team && job.created_by))),
    el("td", badge({ status: job.status ?? "deleted" })),
    el("td.figure", format.hours(job.gpu_hours)),
    cost(job.cost),
    el("td.figure", format.bytes(job.disk_bytes)),
  ];
  fill(byId("teams"), table(["Team", ...figures("GPU hours", costHeading, "GPUs now", "Disk now", "Highest priority")], usage.teams.map(teamRow)));
  const jobs = table(["Job", "Status", ...figures("GPU hours", costHeading, "Disk now")], usage.jobs.map(jobRow));
  fill(byId("jobs"), usage.jobs.length ? jobs : el("p.empty.quiet", "No job ran in this month."));
  say(byId("more"), usage.has_more && `The ${usage.jobs.length} that used most`);
}

const today = new Date();
for (let back = 0; back < MONTHS; back++) {
  const first = new Date(Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - back));
  const name = first.toLocaleDateString("en", { month: "long", year: "numeric", timeZone: "UTC" });
  byId("month").append(el("option", { value: first.toISOString().slice(0, 7) }, name));
}
byId("month").addEventListener("change", keepFresh(refresh, () => 10));
