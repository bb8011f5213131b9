// The status section under the settings form.
// Each column is [key in a conversation's row, key of the header's text].
const CONVERSATION_COLUMNS = [['tokens', 'tokens'], ['window', 'window'], ['threshold', 'trigger'], ['sleeps', 'compactionCount']]

function ConversationTable({ t, rows }) {
  if (!rows?.length) return p('muted', t('noConversations'))
  const renderHeader = (labelKey) => h('th', { key: labelKey, scope: 'col' }, t(labelKey))
  const renderRow = (row) => h('tr', { key: row.id },
    h('td', { title: row.title }, row.title || row.id),
    CONVERSATION_COLUMNS.map(([key]) => h('td', { key }, formatCount(row[key]))))
  const table = h('table', { className: 'ctxl-table' },
    h('thead', null, h('tr', null, renderHeader('recentConversations'), CONVERSATION_COLUMNS.map(([, labelKey]) => renderHeader(labelKey)))),
    h('tbody', null, rows.map(renderRow)))
  return h(Fragment, null, div('scroll', table), p('muted', t('conversationsNote')))
}

function StatusDetails({ t, status }) {
  const { lastSleep: lastCompaction, trouble: processError, problems } = status
  const isActive = status.enabled && !processError
  const isEnforced = isActive && status.auto && !status.noRoom
  return h(Fragment, null,
    div('stat-cards',
      h(StatCard, { label: t('modeLabel'), value: isActive ? t(`mode_${status.mode}`) : t('stockEngine') }),
      h(StatCard, {
        label: t('limit'),
        value: formatCount(isEnforced ? status.limit : null),
        caption: isEnforced ? status.threshold && t('triggerCaption', { tokens: formatCount(status.threshold) }) : t('limitNotEnforced'),
      }),
      h(StatCard, {
        label: t('lastCompaction'),
        value: lastCompaction ? formatSizeChange(lastCompaction) : MISSING_VALUE,
        caption: lastCompaction && formatTime(t, lastCompaction.time),
      })),
    isActive && status.warnings.map((text) => h(Alert, { key: text }, text)),
    h(ConversationTable, { t, rows: status.conversations }),
    h('h4', null, t('problems')),
    problems.length ? h(ProblemList, { t, problems }) : p('muted', t('noProblems')))
}

function StatusSection({ t, query }) {
  return h(Section, { title: t('currentStatus') }, h(QueryResult, { t, query }, (status) => h(StatusDetails, { t, status })))
}
