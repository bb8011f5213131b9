// Removes an interface from the running dsh, and loads the plugin again.
let undoChange = () => {}

function replaceProperty(target, name, value) {
  const descriptor = Object.getOwnPropertyDescriptor(target, name)
  Object.defineProperty(target, name, { value, configurable: true, writable: true })
  return () => (descriptor ? Object.defineProperty(target, name, descriptor) : delete target[name])
}

function wrapMethod(target, name, createWrapper) {
  return replaceProperty(target, name, createWrapper(target[name]))
}

/** Makes dsh skip the `agent/pre-step` listener of the plugin in the row `rowId`. */
function removePreStepListener(ctx, rowId) {
  const hook = ctx.events._hooks['agent/pre-step'].find((each) => each.ctx.fiber.entry?.options.id === rowId)
  return replaceProperty(hook, 'callback', (_, next) => next())
}

/** Applies the change `name` to `owner`, and returns a function that undoes it. */
function applyChange(ctx, agent, owner, name) {
  const getService = (service) => ctx.get(service)[Symbol.for('cordis.original')]
  const sessionPrototype = Object.getPrototypeOf(agent.session)
  switch (owner) {
    case 'export':
      globalThis.removeExport(name) // see module-hooks.cjs
      return () => globalThis.removeExport()
    case 'agent':
      return replaceProperty(agent, name, undefined)
    case 'session':
      return replaceProperty(sessionPrototype, name, undefined)
    case 'logVersion':
      return wrapMethod(getService('sessions'), 'prepare', (prepare) => function (...args) {
        const session = prepare.apply(this, args)
        return Object.assign(session, { header: { ...session.header, version: Number(name) } })
      })
    case 'event': // dsh accepts a log without it, and then cannot reopen that log
      return wrapMethod(sessionPrototype, 'append', (append) => function (type, ...args) {
        return type === name ? { seq: this.seq - 1 } : append.call(this, type, ...args)
      })
    default:
      return replaceProperty(getService(owner), name, undefined)
  }
}

/**
 * `change` is "owner.name", or "" for none. dsh needs most interfaces itself, so a change is undone
 * once the plugin has loaded. With `afterLoad`, it is made then, and lasts until the next call.
 */
export async function reloadPluginWithout(ctx, { session, change, version, afterLoad }) {
  const [owner, name] = change.split('.')
  const entry = [...ctx.get('loader').entries()].find((each) => each.options.id === 'ctxladder')
  const makeChange = () => (owner === 'listener' ? removePreStepListener(ctx, name) : applyChange(ctx, ctx.agents.get(session), owner, name))
  undoChange()
  undoChange = () => {}
  await entry.update({ disabled: true })
  globalThis.hostVersion = version
  const undoLoadChange = change && !afterLoad ? makeChange() : () => {}
  await entry.update({ disabled: false })
  await entry.fiber.await()
  undoLoadChange()
  if (afterLoad) undoChange = makeChange()
}
