// Preloaded into the real dsh, this wraps three of its packages so that a test can remove an export:
// the one in the variable REMOVED_EXPORT, or later by calling `globalThis.removeExport(name)`.
// `globalThis.hostVersion` replaces dsh's version.
const { registerHooks } = require('node:module')

const WRAPPED_PACKAGE = /^@deepseek-ai\/dsh-(compaction|llm|system-prompt)$/
const REMOVABLE_EXPORTS = [
  'BlockAssembler', 'ManualCompactionError', 'compactCheckpointSource', 'createSystemMessage',
  'createUserMessage', 'renderPrompt', 'toolPairingBalancedAfter', 'toolPairingBalancedBefore',
]

globalThis.exportUpdaters = []
globalThis.removeExport = (name) => globalThis.exportUpdaters.forEach((update) => update(name))

function createDataModule(type, text) {
  return { url: `data:${type},${encodeURIComponent(text)}`, shortCircuit: true }
}

function resolve(specifier, context, nextResolve) {
  const resolved = nextResolve(specifier, context)
  if (globalThis.hostVersion && specifier === '@deepseek-ai/dsh-compaction/package.json') {
    return createDataModule('application/json', JSON.stringify({ version: globalThis.hostVersion }))
  }
  if (!WRAPPED_PACKAGE.test(specifier) || !context.conditions.includes('import')) return resolved
  const url = JSON.stringify(resolved.url)
  const assignments = REMOVABLE_EXPORTS.map((name) => `${name} = removed === '${name}' ? undefined : real.${name}`)
  return createDataModule('text/javascript', `
    import * as real from ${url}
    export * from ${url}
    export default real.default
    export let ${REMOVABLE_EXPORTS}
    const update = (removed) => { ${assignments} }
    update(process.env.REMOVED_EXPORT)
    globalThis.exportUpdaters.push(update)`)
}

// The hook that is registered last runs first, and dsh's executable registers its own after this file.
setImmediate(() => registerHooks({ resolve }))
