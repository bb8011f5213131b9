// The meter under the composer. It also warns when the user's limit is not enforced.
const METER_POLL_INTERVAL_MS = 10_000

/** Clicks the tab's button, because dsh gives this slot no API for selecting a view. */
function openLadderTab(t) {
  const tabs = [...document.querySelectorAll('[data-conversation-tabs] [role=tab]')]
  tabs.find((tab) => tab.textContent === t('tab'))?.click()
}

function Meter({ t, sessionId: session, useProjection }) {
  const options = { pollIntervalMs: METER_POLL_INTERVAL_MS, dependency: useHostStateKey(useProjection) }
  const { error, previousData, data = error?.key === 'unreachable' ? previousData : undefined } = useQuery(t, 'meter', { session }, options)
  const buttonProps = { type: 'button', className: 'ctxl-meter', onClick: () => openLadderTab(t) }
  // A lost connection says nothing about the limit, which dsh enforces without the page.
  const isHostError = error && ![...INACTIVE_ERROR_KEYS, 'unreachable'].includes(error.key)
  const failure = isHostError ? error.message : data && describeEnforcementFailure(t, data)
  if (failure) return h('button', { ...buttonProps, title: failure, 'data-failed': true }, t('limitNotEnforced'))
  if (!data) return null

  const { tokens, threshold: triggerTokens, sleeps: compactionCount, fullness: usedFraction } = data
  const titleValues = { tokens: formatCount(tokens), trigger: formatCount(triggerTokens), count: compactionCount }
  const title = error ? t('connectionLost') : t(triggerTokens ? 'meterTitle' : 'meterTitleWithoutTrigger', titleValues)
  return h('button', { ...buttonProps, title, 'aria-label': title, 'data-stale': Boolean(error) },
    triggerTokens && span('progress', h('i', { style: { width: formatPercent(usedFraction) } })),
    triggerTokens ? `${formatShortCount(tokens)} / ${formatShortCount(triggerTokens)}` : formatShortCount(tokens))
}
