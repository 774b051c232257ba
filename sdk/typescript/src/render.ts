// Text for a model, within a budget of bytes.

/** Terminal escape sequences, and control characters other than tab, newline and carriage return. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: they are what it is for
const NOISE = /\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]/g;

/** What the daemon kept of stdout or stderr: `dropped` bytes are missing at `gap` in `data`. */
export interface Stream {
  name: string;
  data: Buffer;
  gap: number;
  dropped: number;
}

/** The first note, the streams, then the other notes. Notes get up to half the budget if output needs the rest. */
export function compose(rawNotes: string[], allStreams: readonly Stream[], budget: number): string {
  if (!Number.isInteger(budget) || budget < 0) throw new RangeError("the budget must be a whole number of bytes");
  const streams = allStreams.filter((stream) => stream.data.length);
  const notes = rawNotes.map((note) => note.replace(NOISE, ""));
  // Each piece pays for a newline, and the last has none.
  const room = budget + 1;
  const needs = streams.map((stream) => size(excerpt(stream, budget)) + 1);
  const forNotes = share(
    notes.map((note) => size(note) + 1),
    Math.max(half(room), room - sum(needs)),
  );
  const forStreams = share(needs, room - sum(forNotes));
  const [first, ...rest] = notes.map((note, at) => clip(note, (forNotes[at] ?? 0) - 1));
  const excerpts = streams.map((stream, at) =>
    excerpt(stream, forStreams[at] === needs[at] ? budget : (forStreams[at] ?? 0) - 1),
  );
  return [first, ...excerpts, ...rest].filter(Boolean).join("\n");
}

/** Equal shares, where what one does not need goes to the others. */
function share(needs: number[], room: number): number[] {
  const shares = needs.map(() => 0);
  const smallestFirst = [...needs.entries()].sort(([, one], [, other]) => one - other);
  for (const [done, [at, need]] of smallestFirst.entries()) {
    shares[at] = Math.min(need, Math.floor((room - sum(shares)) / (needs.length - done)));
  }
  return shares;
}

/** All of it, or as much of its head and tail as fits. */
function excerpt({ name, data, gap, dropped }: Stream, room: number): string {
  const title = `[${name}]\n`;
  const whole = !dropped && data.length <= room && title + text(data).replace(/\n$/, "");
  if (whole && size(whole) <= room) return whole;
  const total = data.length + dropped;
  const each = half(room - size(title + omission(total)));
  if (each < 0) return "";
  const middle = dropped ? gap : half(data.length);
  let [head, tail] = [data.subarray(0, Math.min(middle, each)), data.subarray(Math.max(middle, data.length - each))];
  // A byte that is not UTF-8 grows to three, and so does each half of a character that was cut.
  const excess = (part: Buffer) => size(text(part)) - each;
  const step = (part: Buffer) => Math.max(Math.floor(excess(part) / 3), 1);
  while (excess(head) > 0) head = head.subarray(0, -step(head));
  while (excess(tail) > 0) tail = tail.subarray(step(tail));
  return title + text(head) + omission(total - head.length - tail.length) + text(tail).replace(/\n$/, "");
}

function clip(note: string, room: number): string {
  if (size(note) <= room) return note;
  return room > 3 ? `${note.slice(0, new TextEncoder().encodeInto(note, new Uint8Array(room - 3)).read)}...` : "";
}

const omission = (count: number): string => `\n[... ${count} bytes omitted ...]\n`;
const text = (data: Buffer): string => data.toString().replace(NOISE, "");
const size = (words: string): number => Buffer.byteLength(words);
const half = (count: number): number => Math.floor(count / 2);
export const sum = (counts: number[]): number => counts.reduce((total, count) => total + count, 0);
