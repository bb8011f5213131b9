// What the plugin imports from dsh. A static import of a missing name would fail the whole plugin,
// which then could not tell the user why.
const EXPORT_NAMES_BY_PACKAGE = {
  'dsh-compaction': ['ManualCompactionError', 'compactCheckpointSource', 'toolPairingBalancedAfter', 'toolPairingBalancedBefore'],
  'dsh-llm': ['BlockAssembler', 'createSystemMessage', 'createUserMessage'],
  'dsh-system-prompt': ['renderPrompt'],
}

/** The exports by name, once `loadHostExports` has resolved. */
export const dsh = {}

/** Returns the names of the missing exports. */
export async function loadHostExports() {
  const missingNames = []
  for (const [packageName, names] of Object.entries(EXPORT_NAMES_BY_PACKAGE)) {
    const module = await import(`@deepseek-ai/${packageName}`).catch(() => ({}))
    for (const name of names) dsh[name] = module[name]
    missingNames.push(...listMissingMethods(packageName, module, names))
  }
  return missingNames
}

/** Returns `label.name` for each of `names` that is not a function of `target`. */
export function listMissingMethods(label, target, names) {
  return names.filter((name) => typeof target?.[name] !== 'function').map((name) => `${label}.${name}`)
}

/** dsh's packages all have its version. Resolves to undefined if that cannot be read. */
export async function readHostVersion() {
  const manifest = await import('@deepseek-ai/dsh-compaction/package.json', { with: { type: 'json' } }).catch(() => null)
  return manifest?.default.version
}
