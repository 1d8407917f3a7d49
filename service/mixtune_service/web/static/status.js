// How a job is named and its state is shown, wherever it appears.

import { el } from "./dom.js";
import { describe } from "./files.js";
import * as format from "./format.js";

export const isActive = (job) => job.status === "starting" || job.status === "running";
export const isFinished = (job) => ["succeeded", "failed", "cancelled"].includes(job.status);
export const nameOf = (job) => job.name ?? job.id;
export const modelOf = (job) => describe(job.spec.model.path) ?? job.spec.model.factory;
export const ownerOf = (job) => job.created_by || job.team;
export const addressOf = (job) => `/${job.kind === "evaluation" ? "evaluations" : "jobs"}/${encodeURIComponent(job.id)}`;
export const link = (job, label = nameOf(job)) => el("a.job-name", { href: addressOf(job) }, label);

export const sentence = (text) => text && text[0].toUpperCase() + text.slice(1);

/** A failure may begin with a file's or a setting's name, which must stay as it is. */
export const reasonOf = (job) => (isActive(job) ? sentence(job.reason) : job.reason);

export function badge(job) {
  const stopping = { pause: "Pausing…", cancel: "Cancelling…" }[job.stopping];
  return el(`span.badge.${stopping ? "paused" : job.status}`, stopping ?? sentence(job.status));
}

export function progressBar(job) {
  const value = job.status === "succeeded" ? 1 : job.progress;
  return el(isActive(job) ? "progress" : "progress.resting", { value, "aria-label": "Progress" });
}

export function timeLeft(job) {
  return job.status === "running" && job.eta_seconds ? `${format.duration(job.eta_seconds)} left` : null;
}

export function placeInQueue({ queue_position, expected_start }) {
  const wait = expected_start - Date.now() / 1000;
  const start = expected_start && (wait < 60 ? "should start soon" : `should start in about ${format.duration(wait)}`);
  return queue_position ? format.listed(`Number ${queue_position} in the queue`, start) : null;
}

export const sweepLink = ({ sweep }) => sweep && el("a", { href: `/compare?sweep=${encodeURIComponent(sweep)}` }, "Its sweep");
