// generated.json, which the installer writes from the Python package: the interpreter's path, the
// package version, the settings schema, the tool definitions and the localized messages.
import { readFileSync } from 'node:fs'

export function readGenerated() {
  return JSON.parse(readFileSync(new URL('../generated.json', import.meta.url), 'utf8'))
}

export const generated = readGenerated()
