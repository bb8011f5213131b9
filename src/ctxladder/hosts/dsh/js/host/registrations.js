// Registers the archive tools for the model, and the slash commands for the user.
import { generated } from './generated.js'

const COMMAND_NAMES = ['recall', 'pin', 'unpin', 'ladder']

/**
 * Returns a function that registers again whenever `getKey()` has changed, and leaves nothing
 * registered while the key is false. `register` returns a list of disposers.
 */
function createUpdater(getKey, register) {
  let currentKey = false
  let disposers = []
  return (key = getKey()) => {
    if (key === currentKey) return
    disposers.forEach((dispose) => dispose())
    disposers = key ? register() : []
    currentKey = key
  }
}

/**
 * dsh's /compact rejects arguments. This wraps the registry's `view` method, so that the command
 * accepts a focus and passes it to `engines`. Returns a function that removes the wrapper.
 */
function addCompactFocus(commands, engines, hint) {
  const registry = commands[Symbol.for('cordis.original')] ?? commands
  const stockView = registry.view
  if (typeof stockView !== 'function') return () => {}
  const input = { hint }

  function wrapCommand({ definition, descriptor, ...fields }) {
    async function handler(invocation) {
      if (!engines.wrapEngine(invocation.agent)) return definition.handler(invocation)
      engines.focusByCommandId.set(invocation.commandId, invocation.rawInput.trim())
      try {
        return await definition.handler({ ...invocation, rawInput: '' })
      } finally {
        engines.focusByCommandId.delete(invocation.commandId)
      }
    }
    return { ...fields, definition: { ...definition, input, handler }, descriptor: { ...descriptor, input } }
  }

  registry.view = function view(agent) {
    const commandsByName = stockView.call(this, agent)
    const command = commandsByName.get('compact')
    return command && !command.definition.input ? new Map(commandsByName).set('compact', wrapCommand(command)) : commandsByName
  }
  return () => delete registry.view
}

/** Returns a function that updates the registrations after a change of settings or language. */
export function registerToolsAndCommands(ctx, { config, client, engines, notifier, routeTracker }) {
  const updaters = new Set()

  /** Keeps registrations with an optional dsh service for as long as that service is loaded. */
  function registerWithService(serviceName, getKey, register) {
    ctx.inject([serviceName], (scope) => {
      const update = createUpdater(getKey, () => register(scope[serviceName]))
      update()
      scope.effect(() => {
        updaters.add(update)
        return () => {
          updaters.delete(update)
          update(false)
        }
      })
    })
  }

  async function callPython(method, agent, params, signal) {
    engines.requireEngine(agent)
    await routeTracker.refreshIdleRoute(agent)
    return client.callWithTimeout(method, agent, params, signal)
  }

  function createTool(definition) {
    return {
      ...definition,
      output: { schema: { type: 'string' }, render: (_, text) => [{ type: 'text', text }] },
      execute: (args, { agent, signal }) => callPython('tool', agent, { name: definition.name, arguments: args }, signal)
        .catch((error) => Promise.reject(new Error(notifier.formatError(error)))),
    }
  }

  function createCommand(name) {
    return {
      name,
      description: notifier.formatMessage(`${name}Command`),
      ...name !== 'ladder' && { input: { hint: notifier.formatMessage(`${name}Hint`) } },
      handler: ({ agent, rawInput, signal }) => callPython('command', agent, { name, text: rawInput }, signal)
        .catch((error) => ({ kind: 'error', text: notifier.formatError(error) })),
    }
  }

  /** Another plugin may have registered `name`. That must not prevent the other commands. */
  function tryRegisterCommand(commands, name) {
    try {
      return commands.register(createCommand(name))
    } catch (error) {
      notifier.reportProblem(error)
      return () => {}
    }
  }

  const getToolDefinitions = () => (config.searchOtherSessions.get() ? generated.crossSessionTools : generated.tools)
  registerWithService('tools', () => engines.isEnabled && config.archiveRecall.get() && getToolDefinitions(),
    (tools) => getToolDefinitions().map((definition) => tools.register(createTool(definition))))
  registerWithService('commands', () => config.enabled.get() && notifier.language,
    (commands) => [
      addCompactFocus(commands, engines, notifier.formatMessage('compactHint')),
      ...COMMAND_NAMES.map((name) => tryRegisterCommand(commands, name)),
    ])

  return () => updaters.forEach((update) => update())
}
