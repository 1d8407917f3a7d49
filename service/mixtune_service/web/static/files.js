// A spec names uploads and earlier jobs by id; people know them by name.

import { get, jobPath, optional } from "./api.js";
import * as format from "./format.js";

const known = new Map();

export const isUpload = (path) => typeof path === "string" && /^file-[0-9a-zA-Z]{16,}$/.test(path);
const isJob = (path) => typeof path === "string" && /^job:job-[0-9a-zA-Z]{16,}$/.test(path);

export const remember = (file) => known.set(file.id, file);
export const filenameOf = (path) => known.get(path)?.filename;

export async function lookUp(paths) {
  const unknown = new Set(paths.filter((path) => (isUpload(path) || isJob(path)) && !known.has(path)));
  const address = (path) => (isUpload(path) ? `/v1/files/${path}` : jobPath(path.slice("job:".length)));
  await Promise.all([...unknown].map(async (path) => known.set(path, await optional(get(address(path))))));
}

/** What has been looked up, in words, or else the path itself. */
export function describe(path) {
  const found = known.get(path);
  if (isUpload(path) && found) return `${found.filename} (${format.bytes(found.bytes)})`;
  return found?.name ? `the result of ${found.name}` : path;
}
