// The tab's Archive section: search, and the form for forgetting a text.
function SearchResult({ t, openMessage, result }) {
  return h('button', { type: 'button', className: 'ctxl-result', onClick: () => openMessage(result.reference, result.match) },
    span('muted', `${result.reference} · ${t(`role_${result.role}`)} · ${result.day}`),
    span('excerpt', h(HighlightedText, { segments: result.text })))
}

function SearchResults({ t, session, openMessage, search }) {
  const query = useQuery(t, 'search', { session, ...search })
  return h(QueryResult, { t, query }, ({ results, more: omittedCount }) => {
    if (!results.length) return h('p', { className: 'ctxl-muted', role: 'status' }, t('noResults'))
    return h('div', null,
      results.map((result, index) => h(SearchResult, { key: index, t, openMessage, result })),
      omittedCount > 0 && p('muted', t('omittedCount', { count: formatCount(omittedCount) })))
  })
}

function SearchForm({ t, session, openMessage }) {
  const [query, setQuery] = useState('')
  const [isExact, setIsExact] = useState(false)
  const [submittedSearch, setSubmittedSearch] = useState(null)

  function submitSearch(event) {
    event.preventDefault()
    const trimmedQuery = query.trim()
    if (/^#\d+$/.test(trimmedQuery)) openMessage(trimmedQuery)
    else setSubmittedSearch(trimmedQuery ? { query, exact: isExact } : null)
  }

  return h(Fragment, null,
    h('form', { className: 'ctxl-row ctxl-wrap', role: 'search', onSubmit: submitSearch },
      h(ui.Input, {
        className: 'ctxl-grow',
        value: query,
        placeholder: t('searchPlaceholder'),
        'aria-label': t('searchLabel'),
        onChange: (event) => setQuery(event.target.value),
      }),
      h(ui.Checkbox, { checked: isExact, label: t('exactMatch'), onChange: () => setIsExact(!isExact) }),
      h(SmallButton, { type: 'submit' }, t('search'))),
    submittedSearch && h(SearchResults, { t, session, openMessage, search: submittedSearch }))
}

function ArchiveSection({ t, session, openMessage, overview, forgetFormRef }) {
  // A new key remounts the search form, which clears a forgotten text from its query and results.
  const [searchFormKey, setSearchFormKey] = useState(0)
  const resetSearch = () => setSearchFormKey((key) => key + 1)
  const aside = overview.archived && span('muted', t('messageCount', { count: formatCount(overview.messages) }))
  return h(Section, { title: t('archive'), aside },
    overview.archived ? h(SearchForm, { key: searchFormKey, t, session, openMessage }) : p('muted', t('archiveDisabled')),
    h(ForgetTextForm, { t, session, openMessage, formRef: forgetFormRef, onForgotten: resetSearch }))
}
