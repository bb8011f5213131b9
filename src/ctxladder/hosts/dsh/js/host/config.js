// The config schema, derived from the Python settings. Every field is volatile: dsh applies a
// change without reloading the plugin.
import z from '@deepseek-ai/schemastery'
import { generated } from './generated.js'

/** `min` and `max` are inclusive bounds, and `above` is an exclusive lower bound. */
function createValueSchema({ kind, choices, min, above, max }) {
  if (kind === 'boolean') return z.boolean()
  if (kind === 'text') return z.string()
  if (kind === 'choice') return z.union(choices)
  const numberSchema = kind === 'integer' ? z.number().step(1) : z.number()
  const boundedSchema = numberSchema.min(min ?? above + Number.MIN_VALUE)
  return max === undefined ? boundedSchema : boundedSchema.max(max)
}

function createFieldSchema(field) {
  return createValueSchema(field).default(field.default).description(field.description).volatile()
}

export const Config = z.object(Object.fromEntries(
  Object.entries(generated.fields).map(([name, field]) => [name, createFieldSchema(field)])))

/** Returns the current value of every setting, as a plain object. */
export function getConfigValues(config) {
  return Object.fromEntries(Object.keys(generated.fields).map((name) => [name, config[name].get()]))
}
