// Writes a plan into dsh's event log. Everything here is synchronous, so no other code can observe
// a compaction that has started and not ended.
//
// In dsh's terms, the "surface" is the list of events that the model sees, each identified by its
// sequence number (`seq`). A replacement event "shadows" a range of them.
import { randomUUID } from 'node:crypto'
import { dsh } from './host-exports.js'

/**
 * Applies `replacements` to `session`. Returns the result that /compact reports, or null if there
 * are none. `options.turn` is null while the agent is idle.
 */
export function applyReplacements(tokenMeter, session, replacements, options) {
  if (!replacements.length) return null
  const tokensBySeq = new Map(tokenMeter.measure(session).nodes.map((node) => [node.seq, node.heuristicTokens]))
  for (const replacement of replacements) validateReplacement(session, replacement)
  const results = replacements.map((replacement) => {
    const shadowed = describeShadowedEvents(replacement.seqs, tokensBySeq)
    return replacement.how === 'fold'
      ? appendCheckpoint(session, replacement, shadowed, options)
      : appendTruncatedMessage(session, replacement, shadowed)
  })
  return results[0]
}

/** dsh accepts a range that separates a tool call from its result, and then fails every request. */
function validateReplacement(session, { how, seqs }) {
  const { nodes } = session.surface
  const startIndex = nodes.indexOf(seqs[0])
  const isOnSurface = startIndex >= 0 && seqs.every((seq, offset) => nodes[startIndex + offset] === seq)
  if (!isOnSurface) throw new Error('the conversation changed while its plan was computed')
  if (how === 'shorten') return // the message keeps its type, so pairing is unaffected
  if (!dsh.toolPairingBalancedBefore(session, seqs[0]) || !dsh.toolPairingBalancedAfter(session, seqs.at(-1))) {
    throw new Error('the plan would separate a tool call from its result')
  }
}

function describeShadowedEvents(seqs, tokensBySeq) {
  return {
    shadowedRange: { start: seqs[0], end: seqs.at(-1) },
    shadowedSeqs: seqs,
    shadowedTokenCount: seqs.reduce((sum, seq) => sum + tokensBySeq.get(seq), 0),
  }
}

/** Returns the `session.append` options that make an event replace the events `seqs`. */
function createReplaceOptions(seqs, ...extraSourceSeqs) {
  return {
    surfaceOp: { op: 'replace', startSeq: seqs[0], endSeq: seqs.at(-1) },
    sourceEventSeqs: [...extraSourceSeqs, ...seqs],
  }
}

/** Appends the same events as the stock engine. `compaction/end` is written after an error too. */
function appendCheckpoint(session, { seqs, content, source }, shadowed, { turn, route, commandId }) {
  const ids = { compactionId: randomUUID(), ...commandId && { sourceCommandId: commandId } }
  const checkpointSource = { ...dsh.compactCheckpointSource(ids.compactionId, commandId), ...source }
  const message = dsh.createUserMessage({ content, source: checkpointSource })
  const summary = { ...ids, ...shadowed, summary: content }
  const startSeq = session.append('compaction/start', { ...ids, turn }).seq
  let summarySeq, appendError
  try {
    summarySeq = session.append('compaction/summary', { ...summary, provider: route.provider, model: route.model }).seq
    session.append('user/message', message, createReplaceOptions(seqs, startSeq, summarySeq))
  } catch (error) {
    appendError = error
  }
  const endSeq = session.append('compaction/end', { ...ids, turn, ...appendError && { error: appendError.message } }).seq
  if (appendError) throw appendError
  return { ...summary, startSeq, summarySeq, endSeq }
}

/** dsh cannot rewrite an assistant message, so `how: 'retell'` replaces it with a user message. */
function appendTruncatedMessage(session, { how, seqs, content, source }, shadowed) {
  const { type, data } = session.eventAt(seqs[0])
  const summarySeq = session.append('compaction/prune', shadowed).seq
  const options = createReplaceOptions(seqs)
  if (how === 'retell') session.append('user/message', dsh.createUserMessage({ content, source }), options)
  else if (type === 'tool/result') session.append(type, { ...data, message: { ...data.message, content } }, options)
  else session.append(type, { ...data, content }, options)
  return { ...shadowed, summarySeq }
}

export function createUserMessages(definitions) {
  return definitions.map((definition) => dsh.createUserMessage(definition))
}

/** Returns a step's incoming `messages` with the plan's edits applied and its messages appended. */
export function applyAmendments(messages, { amendments, notes: insertedMessages }) {
  const amendedMessages = [...messages]
  for (const { index, content, source } of amendments) {
    const message = amendedMessages[index]
    amendedMessages[index] = { ...message, content, source: { ...message.source, ...source } }
  }
  return [...amendedMessages, ...createUserMessages(insertedMessages)]
}
