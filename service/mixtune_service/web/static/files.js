// Uploads are named by id in a spec; people know them by their file's name.

import { get, optional } from "./api.js";
import * as format from "./format.js";

const known = new Map();

export const isUpload = (path) => typeof path === "string" && /^file-[0-9a-zA-Z]{16,}$/.test(path);
export const remember = (file) => known.set(file.id, file);
export const sizeOf = (path) => known.get(path)?.bytes;

export async function lookUp(paths) {
  const unknown = new Set(paths.filter((path) => isUpload(path) && !known.has(path)));
  await Promise.all([...unknown].map(async (id) => known.set(id, await optional(get(`/v1/files/${id}`)))));
}

/** An upload that has been looked up, or else the path itself. */
export function describe(path) {
  const file = known.get(path);
  return file ? `${file.filename} (${format.bytes(file.bytes)})` : path;
}
