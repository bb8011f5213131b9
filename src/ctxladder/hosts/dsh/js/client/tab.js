// The Ladder tab of a conversation.
// These errors mean that the plugin does not apply to a conversation, rather than that it failed.
const INACTIVE_ERROR_KEYS = ['switchedOff', 'noEngine', 'notOpen']
const OVERVIEW_POLL_INTERVAL_MS = 5000

/** Returns a value that changes at each step and when the user picks a model: a signal to fetch again. */
function useHostStateKey(useProjection) {
  return JSON.stringify([useProjection('contextPressure')?.projectedTokens, useProjection('modelSelection')?.next])
}

function ContextSection({ t, session, overview }) {
  const [selectedName, setSelectedName] = useState(null)
  const [mutate, { isPending, error, result }] = useMutation(t)
  const selectedPart = overview.parts.find(({ name }) => name === selectedName)
  const compactButton = h(SmallButton, { disabled: isPending, onClick: () => mutate('sleep', { session }) },
    t(isPending ? 'compacting' : 'compactNow'))
  const limitText = overview.limit ? t('tokensOfLimit', { limit: formatCount(overview.limit) }) : t('tokensWithoutLimit')
  const explanation = [!overview.noRoom && overview.reason, ...overview.remarks, t('selectPart')].filter(Boolean).join(' ')
  return h(Section, { title: t('currentContext'), aside: compactButton },
    div('total', span('value', formatCount(overview.tokens)), span('muted', limitText)),
    h(StackedBar, { parts: overview.parts, selectedName: selectedPart?.name, onSelect: setSelectedName }),
    selectedPart ? h(PartText, { t, session, part: selectedPart }) : p('muted', explanation),
    overview.warnings.map((text) => h(Alert, { key: text }, text)),
    error && h(Alert, { tone: 'error' }, error.message),
    result?.slept === false && h(Alert, null, t('nothingToCompact')))
}

function PartText({ t, session, part }) {
  const query = useQuery(t, 'part', { session, name: part.name }, { dependency: part.tokens })
  return h(QueryResult, { t, query }, ({ text }) => h(TextBlock, { label: part.label }, text))
}

function Overview({ t, session, overview }) {
  const [openedMessage, setOpenedMessage] = useState(null)
  const forgetFormRef = useRef()
  const commonProps = { t, session, openMessage: (reference, match) => setOpenedMessage({ reference, match }) }
  const closeDialog = () => setOpenedMessage(null)

  function focusForgetForm() {
    closeDialog()
    // Deferred, because a closing dialog returns the focus to the element that opened it.
    setTimeout(() => {
      scrollToCenter(forgetFormRef.current)
      forgetFormRef.current?.querySelector('input').focus()
    })
  }

  if (!overview.messages) return p('muted empty', t('noMessages'))
  return h(Fragment, null,
    h(ContextSection, { t, session, overview }),
    h(HistorySection, { t, history: overview.history, triggerTokens: overview.threshold }),
    h(CompactionsSection, { ...commonProps, reports: overview.reports }),
    h(PinsSection, { ...commonProps, pins: overview.pins }),
    h(ArchiveSection, { ...commonProps, overview, forgetFormRef }),
    overview.problems.length > 0 && h(Section, { title: t('problems') }, h(ProblemList, { t, problems: overview.problems })),
    openedMessage && h(MessageDialog, {
      ...commonProps, ...openedMessage, key: openedMessage.reference, overview, onClose: closeDialog, onForgetText: focusForgetForm,
    }))
}

function LadderTab({ t, sessionId: session, useProjection }) {
  const options = { pollIntervalMs: OVERVIEW_POLL_INTERVAL_MS, dependency: useHostStateKey(useProjection) }
  const { data, error, previousData } = useQuery(t, 'overview', { session }, options)
  // The tab shares its scroll container with the chat, which leaves it scrolled to the bottom.
  const scrollToTop = useCallback((element) => element?.scrollIntoView(), [session])
  const isInactive = INACTIVE_ERROR_KEYS.includes(error?.key)
  // After an error the last overview stays mounted, so that its fields keep what the user has typed.
  const overview = isInactive ? undefined : data ?? previousData

  function renderBanner() {
    if (data) return h(EnforcementAlert, { t, state: data })
    if (isInactive) return h(Alert, null, error.message)
    if (overview && error.key === 'unreachable') return h(Alert, null, t('connectionLost'))
    return h(QueryResult, { t, query: { error } })
  }

  return h('div', { className: 'ctxl-page ctxl-tab', ref: scrollToTop },
    renderBanner(),
    overview && h(Overview, { key: session, t, session, overview }))
}
