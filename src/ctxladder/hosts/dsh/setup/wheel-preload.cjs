// In the Python wheel's single-file dsh, NESTED_PACKAGE is installed only under PARENT_PACKAGE, so
// the web app's workspace controller cannot resolve it. If that import fails, resolve it from there.
const { createRequire, registerHooks } = require('node:module')
const { pathToFileURL } = require('node:url')

const NESTED_PACKAGE = '@deepseek-ai/dsh-host-directory-picker'
const PARENT_PACKAGE = `${NESTED_PACKAGE}-browse`

// Restore the user's NODE_OPTIONS, so that the agent's subprocesses do not preload this file.
const userOptions = (process.env.NODE_OPTIONS ?? '').replace(/ --require "(?:\\.|[^"\\])*wheel-preload\.cjs"$/, '')
if (userOptions) process.env.NODE_OPTIONS = userOptions
else delete process.env.NODE_OPTIONS

if (process.getBuiltinModule?.('node:sea')?.isSea()) {
  registerHooks({
    resolve(specifier, context, nextResolve) {
      if (specifier !== NESTED_PACKAGE) return nextResolve(specifier, context)
      try {
        return nextResolve(specifier, context)
      } catch {
        const parentPath = createRequire(context.parentURL).resolve(PARENT_PACKAGE)
        return { url: pathToFileURL(createRequire(parentPath).resolve(NESTED_PACKAGE)).href, shortCircuit: true }
      }
    },
  })
}
