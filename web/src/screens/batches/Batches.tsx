// The list of batches, the newest first.

import { Anchor, Badge, TextInput } from "@mantine/core";
import { Search } from "lucide-react";
import type { ReactNode } from "react";
import { Link } from "wouter";
import { useFeed, useViewer, withQuery } from "../../api";
import { Ago, Empty, formatCount, Loaded, Page, useParam } from "../../components";
import { type Column, VirtualTable } from "../../components/VirtualTable";
import { type Summary, VerdictBar, warmShareOf } from "./verdicts";

interface Batch {
  name: string;
  owner: string;
  startedAt: string;
  updatedAt: string;
}

interface Listing {
  batches: Batch[];
  count: number;
  summaries: Map<string, Summary>;
}

type News = Omit<Listing, "summaries"> | { of: string; summary: Summary };

function applied(listing: Listing = { batches: [], count: 0, summaries: new Map() }, news: News): Listing {
  if ("of" in news) return { ...listing, summaries: listing.summaries.set(news.of, news.summary) };
  return { ...listing, ...news };
}

const keyOf = ({ owner, name }: Batch) => `${owner}/${name}`;

export function Batches() {
  const { isAdmin } = useViewer();
  const [text, setText] = useParam("q");
  const feed = useFeed<Listing, News>("/api/batches", applied);
  const summarized = (show: (summary: Summary) => ReactNode) => (batch: Batch) => {
    const summary = feed.data?.summaries.get(keyOf(batch));
    return summary && show(summary);
  };
  const nameOf = ({ name, owner }: Batch) => (
    <Anchor component={Link} href={withQuery(`/batches/${name}`, { owner: isAdmin ? owner : "" })} fw={500}>
      {name}
    </Anchor>
  );
  const again = ({ runAgainCount }: Summary) => (runAgainCount ? <Badge color="red">{formatCount(runAgainCount)}</Badge> : "0");
  const columns: Column<Batch>[] = [
    { key: "name", title: "Batch", width: "minmax(90px, 1fr)", cell: nameOf },
    ...(isAdmin ? [{ key: "owner", title: "Owner", width: "0.6fr", cell: (batch: Batch) => batch.owner }] : []),
    { key: "claims", title: "Claims", width: "70px", cell: summarized(({ claims }) => formatCount(claims)) },
    { key: "verdicts", title: "Verdicts", width: "1fr", from: 560, cell: summarized((summary) => <VerdictBar summary={summary} size={8} />) },
    { key: "again", title: "To run again", width: "90px", cell: summarized(again) },
    { key: "warm", title: "Warm", width: "56px", from: 700, cell: summarized(warmShareOf) },
    { key: "started", title: "Started", width: "100px", from: 460, cell: (batch) => <Ago time={batch.startedAt} /> },
    { key: "changed", title: "Changed", width: "100px", from: 820, cell: (batch) => <Ago time={batch.updatedAt} /> },
  ];
  return (
    <Page title="Batches" description="What became of each claim, and whose doing that was">
      <Loaded feed={feed}>
        {({ batches, count }) => {
          if (!count) {
            return (
              <Empty title="There are no batches yet" command="sandfleet claim POOL --batch run-1 --count 10">
                Give your claims a batch's name, and its report shows here.
              </Empty>
            );
          }
          const rows = batches.filter((batch) => keyOf(batch).toLowerCase().includes(text.toLowerCase()));
          return (
            <>
              <TextInput
                aria-label="Search"
                placeholder="Search by name"
                description={count > batches.length && `These are the newest ${formatCount(batches.length)} of ${formatCount(count)}.`}
                leftSection={<Search size={15} />}
                maw={420}
                value={text}
                onChange={(event) => setText(event.target.value)}
              />
              {rows.length ? (
                <VirtualTable label="Batches" {...{ rows, columns, keyOf }} maxHeight="max(320px, calc(100dvh - 180px))" />
              ) : (
                <Empty title="No batch matches">Search for a part of its name.</Empty>
              )}
            </>
          );
        }}
      </Loaded>
    </Page>
  );
}
