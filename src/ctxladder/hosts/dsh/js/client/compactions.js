// The list of compactions, each with its loss report.
const INITIAL_COMPACTION_COUNT = 5
const COMPACTION_PAGE_SIZE = 50

/** `links` holds `[label, reference]` pairs. */
function MessageLinkList({ t, openMessage, links = [], omittedCount }) {
  if (!links.length) return span('muted', t('none'))
  return div('link-list',
    links.map(([label, reference]) => h(MessageLink, { key: label, openMessage, reference }, label)),
    omittedCount > 0 && span('muted', t('omittedCount', { count: formatCount(omittedCount) })))
}

function LossReport({ t, session, openMessage, report }) {
  const query = useQuery(t, 'loss', { session, time: report.time })
  const renderRow = (key, content) => content && h(Fragment, { key }, h('dt', null, t(key)), h('dd', null, content))
  const renderLinks = (links, omittedCount) => h(MessageLinkList, { t, openMessage, links, omittedCount })
  const renderLines = (lines) => lines?.length > 0 && lines.map((line) => h('div', { key: line }, line))
  return h(QueryResult, { t, query }, (loss) => h('dl', { className: 'ctxl-report' },
    renderRow('reason', report.reason),
    renderRow('compactedRange', report.folded && t(`compactedBy_${report.author}`, { range: report.folded })),
    renderRow('truncated', report.shortened.length > 0 && renderLinks(report.shortened.map((reference) => [reference, reference]))),
    renderRow('droppedLines', renderLines(loss.dropped)),
    renderRow('rejectedLines', renderLines(loss.rejected)),
    renderRow('removedFiles', renderLinks(loss.files, loss.moreFiles)),
    renderRow('removedNames', renderLinks(loss.names, loss.moreNames))))
}

function CompactionRow({ t, session, openMessage, report }) {
  const [isOpen, setIsOpen] = useState(false)
  return h('details', { className: 'ctxl-compaction', onToggle: (event) => setIsOpen(event.currentTarget.open) },
    h('summary', null,
      span('label', t('compactionNumber', { number: report.number })),
      span('grow', formatSizeChange(report)),
      report.author && h(ui.Tag, { tone: 'neutral' }, t(`author_${report.author}`)),
      span('muted no-shrink', formatTime(t, report.time))),
    isOpen && h(LossReport, { t, session, openMessage, report }))
}

function CompactionsSection({ t, session, openMessage, reports }) {
  const [visibleCount, setVisibleCount] = useState(INITIAL_COMPACTION_COUNT)
  const rows = reports.slice(0, visibleCount).map((report) => h(CompactionRow, { key: report.time, t, session, openMessage, report }))
  const hiddenCount = reports.length - visibleCount
  const showNextPage = () => setVisibleCount(visibleCount + COMPACTION_PAGE_SIZE)
  return h(Section, { title: t('compactions') },
    rows.length ? h('div', null, rows) : p('muted', t('noCompactions')),
    hiddenCount > 0 && h('div', null, h(SmallButton, { onClick: showNextPage }, t('showOlderCompactions', { count: hiddenCount }))))
}
