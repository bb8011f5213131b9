// Trial compactions. dsh validates the order of a log's events only when it reopens the log, so a
// compaction that it accepts today could make the session impossible to resume.
import { randomUUID } from 'node:crypto'
import { mkdtemp, rm } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { isDeepStrictEqual } from 'node:util'
import { dsh } from './host-exports.js'
import { applyReplacements } from './plan-writer.js'

const TRIAL_ROUTE = { provider: 'trial', model: 'trial' }
const TRIAL_SOURCE = { ctxladder: { tiers: [] } }

/** Returns a session that is not in dsh's store, so no other plugin sees it and it is not saved. */
export function createTrialSession(ctx, events) {
  return ctx.sessions.prepare(`ctxladder-trial-${randomUUID()}`, { seed: events })
}

/** Makes each kind of replacement in the empty `session`, during a turn and after it. */
export function writeSampleCompactions(ctx, session) {
  const content = [{ type: 'text', text: 'A trial message.' }]
  function replaceNewMessage(how, turn, source) {
    const message = dsh.createUserMessage({ content, source: { kind: 'user' } })
    const { seq } = session.append('user/message', message, { surfaceOp: 'append' })
    applyReplacements(ctx.tokenMeter, session, [{ how, seqs: [seq], content, source }], { turn, route: TRIAL_ROUTE })
  }
  function replaceInEachWay(turn) {
    replaceNewMessage('fold', turn, TRIAL_SOURCE)
    replaceNewMessage('retell', turn, { kind: 'ctxladder', ...TRIAL_SOURCE })
    replaceNewMessage('shorten', turn)
  }
  session.append('turn/start', { turn: 1 })
  replaceInEachWay(1)
  session.append('turn/end', { turn: 1, reason: { kind: 'completed' } })
  replaceInEachWay(null)
}

/** Saves `session` in a temporary directory with dsh's own persistence. Throws unless it reads back whole. */
export async function verifyReopening(session) {
  const { Context } = await import('@deepseek-ai/cordis')
  const persistencePlugin = await import('@deepseek-ai/dsh-session-persistence-jsonl')
  const root = await mkdtemp(join(tmpdir(), 'ctxladder-trial-'))
  const trialCtx = new Context()
  const fiber = trialCtx.plugin(persistencePlugin, { root })
  try {
    await fiber.await()
    const persistence = trialCtx.get('sessionPersistence')
    const events = session.snapshotEvents()
    const writer = await persistence.create(session.header)
    await writer.append(events).finally(() => writer.close())
    const reader = await persistence.open(session.id, 'read')
    const stored = await reader.read().finally(() => reader.close())
    const listData = (list) => list.map(({ type, data }) => [type, data])
    if (!isDeepStrictEqual(listData(stored.events), listData(events))) throw new Error('the log changed when it was reopened')
  } finally {
    await fiber.dispose()
    await rm(root, { recursive: true, force: true })
  }
}
