// Prints the JSON Schemas that zod 4, and zod 3 with zod-to-json-schema, emit for a broad set of types.
import { z as z4 } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

// The types that both releases spell alike.
function common(z) {
  const s = z.string();
  const n = z.number();
  const int = n.int();
  const point = z.object({ x: n, y: n });
  const color = z.enum(["red", "green", "blue"]);
  const cat = z.object({ kind: z.literal("cat"), lives: int.min(0).max(9) });
  const dog = z.object({ kind: z.literal("dog"), tricks: z.array(s).max(3) });
  const tree = z.object({ name: s, children: z.lazy(() => z.array(tree)) });
  const sum = z.lazy(() => z.union([n, z.object({ left: sum, right: sum })]));
  const formats = ["email", "url", "uuid", "cuid", "cuid2", "ulid", "nanoid", "emoji", "base64", "base64url", "jwt"];
  return {
    ...Object.fromEntries([...formats, "datetime", "date", "time", "duration"].map((name) => [name, s[name]()])),
    string: s,
    bounded: s.min(2).max(40),
    exact: s.length(5),
    nonempty: s.nonempty(),
    regex: s.regex(/^[A-Z]{3}-\d{2,4}$/),
    unanchored: s.regex(/\d\d/),
    slug: s.regex(/^[a-z0-9]+(?:-[a-z0-9]+)*$/).max(30),
    password: s.min(8).regex(/[A-Z]/).regex(/[a-z]/).regex(/\d/),
    lookahead: s.regex(/^(?=.*[A-Z])(?=.*\d)\S{8,20}$/),
    affixes: s.startsWith("id_").endsWith(".png"),
    includes: s.includes("needle"),
    shortEmail: s.email().max(30),
    offset: s.datetime({ offset: true }),
    local: s.datetime({ local: true }),
    milliseconds: s.datetime({ precision: 3 }),
    number: n,
    int,
    positive: n.positive(),
    negative: int.negative(),
    nonnegative: int.nonnegative(),
    unit: n.min(0).max(1),
    open: n.gt(0.1).lt(0.2),
    fives: int.multipleOf(5).min(7).max(1000),
    cents: n.multipleOf(0.01).nonnegative(),
    safe: n.safe(),
    boolean: z.boolean(),
    null: z.null(),
    any: z.any(),
    unknown: z.unknown(),
    literal: z.literal(4.5),
    color,
    native: z.nativeEnum({ A: 1, B: 2 }),
    nullable: s.nullable(),
    nullableEnum: color.nullable(),
    nullish: z.object({ a: n.nullish() }),
    defaults: z.object({ a: s.default("x"), b: n.optional().describe("a number") }),
    readonly: z.array(n).readonly(),
    array: z.array(point).min(1).max(4),
    matrix: z.array(z.array(n).length(2)).length(2),
    tuple: z.tuple([s, int, z.boolean()]),
    rest: z.tuple([s]).rest(n),
    strict: point.strict(),
    passthrough: point.passthrough(),
    catchall: point.catchall(s),
    partial: point.partial(),
    empty: z.object({}),
    extended: point.extend({ label: s }).omit({ y: true }),
    record: z.record(s, n),
    enumRecord: z.record(color, int),
    patternRecord: z.record(s.regex(/^x-[a-z]+$/), s),
    shortKeys: z.record(s.min(1).max(2), z.boolean()),
    uuidRecord: z.record(s.uuid(), point),
    union: z.union([s, n, point]),
    literals: z.union([z.literal(1), z.literal("a"), z.literal(true)]),
    discriminated: z.discriminatedUnion("kind", [cat, dog]),
    pets: z.array(z.discriminatedUnion("kind", [cat, dog])),
    intersection: z.intersection(point, z.object({ name: s })),
    scalarIntersection: z.intersection(n.min(1), n.max(5)),
    reused: z.object({ from: point, to: point }),
    tree,
    sum,
    order: z.object({
      id: s.uuid(),
      customer: z.object({ name: s.min(1), email: s.email(), site: s.url().optional() }),
      lines: z.array(z.object({ sku: s.regex(/^\w{4,8}$/), count: int.positive(), price: n.multipleOf(0.01) })).min(1),
      placed: s.datetime(),
      notes: z.record(s, s).optional(),
    }),
  };
}

function only4(z) {
  const formats = ["guid", "uuidv4", "uuidv7", "xid", "ksuid", "ipv4", "ipv6", "cidrv4", "cidrv6", "e164", "hostname"];
  const more = ["httpUrl", "hex", "mac", "int32", "uint32", "float32", "float64", "json"];
  return {
    ...Object.fromEntries([...formats, ...more].map((name) => [name, z[name]()])),
    hash: z.hash("sha256"),
    lowercase: z.string().lowercase(),
    template: z.templateLiteral([z.number(), z.enum(["px", "em"])]),
    several: z.literal(["a", 2, null]),
    partialRecord: z.partialRecord(z.enum(["a", "b"]), z.number()),
    looseRecord: z.looseRecord(z.string().regex(/^n_/), z.number()),
    xor: z.xor([z.object({ a: z.string() }), z.object({ b: z.number() })]),
    never: z.object({ a: z.string(), b: z.never().optional() }),
    named: z.object({ a: z.string().meta({ id: "Name" }) }),
  };
}

const schemas = {};
for (const [name, type] of Object.entries({ ...common(z4), ...only4(z4) })) {
  schemas[`zod 4 ${name}`] = z4.toJSONSchema(type);
  schemas[`zod 4 ${name}, as input in draft 7`] = z4.toJSONSchema(type, { target: "draft-7", io: "input", reused: "ref" });
}
for (const [name, type] of Object.entries({ ...common(z3), set: z3.set(z3.string()), ip: z3.string().ip() })) {
  schemas[`zod 3 ${name}`] = zodToJsonSchema(type);
}
console.log(JSON.stringify(schemas));
