// A dsh plugin for tests. It serves, on loopback, the actions that the SDK has no call for.
import { writeFileSync } from 'node:fs'
import { createServer } from 'node:http'
import { json } from 'node:stream/consumers'
import { reloadPluginWithout } from './host-changes.mjs'

export const inject = ['agents', 'sessions']

export function apply(ctx) {
  const requestOverrides = new Map() // by session id
  ctx.on('agent/request', async ({ agent }, next) => ({ ...await next(), ...requestOverrides.get(agent.session.id) }))

  async function runCommand({ session, line }) {
    const execution = await ctx.get('commands').execute(ctx.agents.get(session), line, [], new AbortController().signal)
    return execution?.result
  }

  function updateConfig({ config }) {
    const pluginEntry = [...ctx.get('loader').entries()].find((entry) => entry.options.id === 'ctxladder')
    return pluginEntry.update({ config })
  }

  function setModel({ session, model }) {
    requestOverrides.set(session, { model })
  }

  /** Forks `session` as `name`, and runs a turn there. */
  async function forkAndRunTurn({ session, name, text, recordsParent = true }) {
    const importModule = (module) => ctx.get('loader').import(`@deepseek-ai/${module}`)
    const [{ buildForkSeed }, { createUserMessage }] = await Promise.all([importModule('dsh-session/fork'), importModule('dsh-llm')])
    const parent = ctx.agents.get(session)
    const events = parent.session.snapshotEvents()
    await ctx.agents.create({
      sessionId: name,
      seed: buildForkSeed(events, events.length - 1),
      inheritedEventCount: events.length,
      meta: { cwd: parent.session.header.cwd, ...recordsParent && { parentSession: session }, isSeeded: true },
      agentOptions: parent.options,
    })
    const fork = ctx.agents.get(name)
    fork.followup(createUserMessage({ content: [{ type: 'text', text }], source: { kind: 'user' } }))
    await fork.whenIdle()
    await ctx.sessions.flush(fork.session)
  }

  const handlersByAction = {
    command: runCommand,
    configure: updateConfig,
    route: setModel,
    forkAndSay: forkAndRunTurn,
    reloadWithout: (params) => reloadPluginWithout(ctx, params),
    pid: () => process.pid,
    isIdle: () => ctx.agents.list().every((agent) => agent.status === 'idle'),
  }

  async function runAction({ action, ...params }) {
    try {
      return { value: await handlersByAction[action](params) ?? null }
    } catch (error) {
      return { error: error.stack }
    }
  }

  const server = createServer(async (request, response) => {
    response.end(JSON.stringify(await runAction(await json(request))))
  })
  server.listen(0, '127.0.0.1', () => writeFileSync(process.env.REMOTE_PORT_FILE, String(server.address().port))).unref()
  ctx.effect(() => () => {
    server.closeAllConnections()
    server.close()
  })
}
