// Lets the scenarios in tests/python/sdk drive this SDK. Each line of stdin asks for a member of an object, or calls it.

import { createInterface } from "node:readline";
import { type DescMessage, fromBinary, isMessage, toBinary } from "@bufbuild/protobuf";
import { Client } from "sandboxd";
import * as v1 from "sandboxd/v1";

// biome-ignore lint/suspicious/noExplicitAny: what crosses the pipe has no types
type Any = any;

const schemas = new Map<string, DescMessage>(Object.values<Any>(v1).map((it) => [it.typeName, it]));
const objects: Any[] = [{ connect: (options: Any) => new Client(options) }];
const callbacksAwaited = new Map<number, (value: unknown) => void>();
let callbacks = 0;

const say = (message: object) => console.log(JSON.stringify(message));
const mapValues = (object: object, map: (value: Any) => unknown) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, map(value)]));

function encode(value: Any): unknown {
  if (value instanceof Uint8Array) return { $bytes: Buffer.from(value).toString("base64") };
  if (Array.isArray(value)) return value.map(encode);
  if (typeof value === "function") return { $method: true };
  if (typeof value !== "object" || value === null) return value ?? null;
  const schema = isMessage(value) && schemas.get(value.$typeName);
  if (schema) return { $message: schema.typeName, data: encode(toBinary(schema, value)) };
  if (Object.getPrototypeOf(value) === Object.prototype) return mapValues(value, encode);
  return { $object: objects.push(value) - 1, isIterator: Symbol.asyncIterator in value };
}

function decode(value: Any): Any {
  if (Array.isArray(value)) return value.map(decode);
  if (typeof value !== "object" || value === null) return value ?? undefined;
  if ("$bytes" in value) return Buffer.from(value.$bytes, "base64");
  if ("$message" in value) return fromBinary(schemas.get(value.$message) as DescMessage, decode(value.data));
  if ("$timeout" in value) return AbortSignal.timeout(value.$timeout);
  if ("$function" in value) return (...given: unknown[]) => callBack(value.$function, given);
  return mapValues(value, decode);
}

function callBack(which: number, given: unknown[]): Promise<unknown> {
  const callback = callbacks++;
  say({ callback, function: which, arguments: encode(given) });
  return new Promise((resolve) => callbacksAwaited.set(callback, resolve));
}

async function answer({ id, object, member, arguments: given }: Any): Promise<void> {
  try {
    const target = objects[object];
    say({ id, value: encode(given ? await target[member](...decode(given)) : target[member]) });
  } catch (error) {
    const { name, message } = error as Error;
    say({ id, error: encode(error), name, message });
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  const message = JSON.parse(line);
  if ("callback" in message) callbacksAwaited.get(message.callback)?.(decode(message.value));
  else answer(message);
}
process.exit();
