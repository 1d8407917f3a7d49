// Numbers and times as people read them. A value that is missing is a dash.

const known = (format) => (value, ...rest) => (value == null || !Number.isFinite(value) ? "–" : format(value, ...rest));

export const count = known((value) => Math.round(value).toLocaleString("en"));
export const compact = known((value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 }));
export const loss = known((value) => value.toFixed(3));
export const percent = known((fraction) => `${Math.round(fraction * 100)}%`);
export const finePercent = known((fraction) => `${(fraction * 100).toFixed(1)}%`.replace("-", "−"));
export const figure = known((value) => (Math.abs(value) < 1000 ? loss(value) : count(value)).replace("-", "−"));
export const hours = known((value) => value.toLocaleString("en", value < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 1 }));
export const money = known((value) => value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 }));
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const listed = (...parts) => parts.filter(Boolean).join(" · ");

/** A relative change, with its sign. Small ones keep the digits that a forgetting budget is judged by. */
export const change = known((fraction) => {
  const digits = Math.abs(fraction * 100).toFixed(Math.abs(fraction) < 0.1 ? 2 : 1);
  return `${Number(digits) === 0 ? "" : fraction < 0 ? "−" : "+"}${digits}%`;
});

export const bytes = known((value) => {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
});

export const duration = known((seconds) => {
  const minutes = Math.round(seconds / 60);
  if (seconds < 59.5) return `${Math.max(0, Math.round(seconds))} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
  return `${Math.round(minutes / 1440)} days`;
});

export const moment = known((time) => new Date(time * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" }));

export const ago = known((time) => {
  const seconds = Date.now() / 1000 - time;
  if (seconds < 60) return "just now";
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  if (seconds < 86_400) return `${Math.floor(seconds / 3600)} h ago`;
  return new Date(time * 1000).toLocaleDateString("en", { dateStyle: "medium" });
});
