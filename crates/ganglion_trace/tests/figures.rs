//! The figures are well-formed, put things where the data says, and keep text as text.

use std::thread::sleep;
use std::time::Duration;

use ganglion_trace::*;
use roxmltree::{Document, Node};

const HOSTILE: &str = "</text></script><svg onload='f()'>&amp;\"]]>\0\u{202e}\u{ffff}";
const SHOWN: &str = r#"</text></script><svg onload='f()'>&amp;"]]>\u{0}\u{202e}\u{ffff}"#;

/// Three decode steps of three layers, each a wait for a read and then a cluster.
fn run(wait_micros: u64) -> Recorder {
    let recorder = Recorder::new(1 << 20);
    recorder.set_grid(3, 4);
    for millis in [5, 10, 20] {
        recorder.step(Phase::Decode, 1);
        for layer in 0..3 {
            let (start, stall) = (recorder.now(), stall!(recorder, "demand read"));
            sleep(Duration::from_micros(wait_micros));
            drop(stall);
            let read = recorder.flash_span("read", start, recorder.now(), []);
            let _span = span!(recorder, "cluster", layer = layer).follows(read);
            recorder.cluster_use(layer, 2, [ClusterUse::Hit, ClusterUse::Miss][layer % 2]);
            sleep(Duration::from_micros(100));
        }
        recorder.token(0, HOSTILE, Duration::from_millis(millis));
    }
    recorder
}

fn html(recorder: &Recorder) -> String {
    let mut page = Vec::new();
    recorder.write_html(&mut page).unwrap();
    String::from_utf8(page).unwrap()
}

/// The figure in the section `id`.
fn figure<'a>(page: &'a str, id: &str) -> Document<'a> {
    let section = page.split_once(&format!("<section id=\"{id}\">")).unwrap().1;
    let section = section.split_once("</section>").unwrap().0;
    let figure = section.split_once("<figure>").unwrap().1.split_once("</figure>").unwrap().0;
    Document::parse(figure).unwrap()
}

/// The elements of a class, without the legend's.
fn of_class<'a>(svg: &'a Document, class: &str) -> Vec<Node<'a, 'a>> {
    let has = |node: &Node, class| {
        node.attribute("class").is_some_and(|all| all.split(' ').any(|it| it == class))
    };
    svg.descendants().filter(|node| has(node, class) && !has(node, "key")).collect()
}

fn number(node: Node, name: &str) -> f64 {
    node.attribute(name).unwrap().parse().unwrap()
}

fn tip<'a>(bar: &Node<'a, 'a>) -> &'a str {
    bar.first_child().unwrap().text().unwrap()
}

#[test]
fn a_window_shows_its_own_spans_and_an_arrow_for_each_read() {
    let recorder = run(100);
    for (window, clusters) in [
        (Window::Decode(1..3), 6),
        (Window::Decode(2..9), 3),
        (Window::Decode(3..9), 0),
        (Window::Time(Duration::ZERO..Duration::MAX), 9),
    ] {
        let text = timeline_svg(&[("run", &recorder)], window);
        let svg = Document::parse(&text).unwrap();
        assert_eq!(["arrival", "arrow"].map(|class| of_class(&svg, class).len()), [clusters; 2]);
        assert_eq!(text.contains("nothing was recorded"), clusters == 0);
    }
    let text = timeline_svg(&[("run", &recorder)], Window::Layers { step: 1, layers: 1..3 });
    let svg = Document::parse(&text).unwrap();
    let layers: Vec<_> =
        of_class(&svg, "arrival").iter().map(|it| tip(it).chars().last()).collect();
    assert_eq!(layers, [Some('1'), Some('2')]);
}

#[test]
fn stacked_runs_start_together_and_share_one_scale() {
    let runs = [run(100), run(5000)];
    let text = timeline_svg(&[(HOSTILE, &runs[0]), ("slow", &runs[1])], Window::Decode(0..1));
    let svg = Document::parse(&text).unwrap();
    assert_eq!(of_class(&svg, "heading")[0].text(), Some(SHOWN));

    let [first, second] = runs.map(|recorder| {
        let mut json = Vec::new();
        recorder.write_chrome(&mut json).unwrap();
        let trace: serde_json::Value = serde_json::from_slice(&json).unwrap();
        let step =
            trace["traceEvents"].as_array().unwrap().iter().find(|it| it["name"] == "decode");
        step.unwrap()["dur"].as_f64().unwrap()
    });
    let [above, below] = of_class(&svg, "step")[..] else { panic!("expected two steps") };
    assert!(number(above, "x") == number(below, "x") && number(above, "y") < number(below, "y"));
    let widths = [above, below].map(|step| number(step, "width"));
    let per_micro = widths[0].max(widths[1]) / first.max(second);
    assert!((widths[0].min(widths[1]) - first.min(second) * per_micro).abs() < 2.5);
}

#[test]
fn the_report_draws_what_was_counted() {
    let page = html(&run(100));
    assert!(page.contains("<dt>cache hits in decode</dt><dd>66.7%</dd>"));
    assert!(page.contains("<dt>median token</dt><dd>10.0 ms</dd>"));
    assert!(
        figure(&page, "stalls")
            .descendants()
            .any(|it| it.text().is_some_and(|it| it.starts_with("9 × ")))
    );
    let cache = figure(&page, "cache");
    let cells: Vec<_> = of_class(&cache, "level5").iter().map(tip).collect();
    assert_eq!(cells, ["layer 0, cluster 2: 3", "layer 2, cluster 2: 3", "layer 1, cluster 2: 3"]);
    let latencies = figure(&page, "latencies");
    let heights: Vec<_> =
        of_class(&latencies, "latency").iter().map(|&it| number(it, "height")).collect();
    assert_eq!(heights, [heights[0], 2.0 * heights[0], 4.0 * heights[0]]);
}

#[test]
fn names_and_generated_text_stay_text_in_the_report() {
    let recorder = run(100);
    recorder.describe(HOSTILE, HOSTILE);
    drop((recorder.stall(HOSTILE, [(HOSTILE, 1)]), recorder.queue_span(HOSTILE, HOSTILE, [])));
    let page = html(&recorder);
    assert!(!["<svg onload", "</script", "\0", "\u{202e}"].iter().any(|it| page.contains(it)));
    for id in ["timeline", "layers", "stalls", "cache", "latencies"] {
        assert_eq!(figure(&page, id).descendants().filter(|it| it.has_tag_name("svg")).count(), 1);
    }
    let text = &page[page.find("<pre").unwrap()..page.rfind("</section>").unwrap()];
    let text = Document::parse(text).unwrap();
    assert_eq!(text.root_element().text().unwrap(), format!("\n{}", SHOWN.repeat(3)));
}

#[test]
fn a_report_on_nothing_says_so_and_one_that_lacks_records_says_that() {
    let page = html(&Recorder::off());
    assert!(
        page.contains("No step was recorded")
            && !page.contains("<svg")
            && !page.contains("id=\"dropped\"")
    );
    let recorder = run(1);
    (0..40_000).for_each(|_| recorder.counter("level", 1.0));
    assert!(html(&recorder).contains(&format!("{} records dropped", recorder.dropped())));
}

#[test]
fn a_line_plot_joins_finite_points_from_left_to_right_and_marks_the_optimum() {
    let points = vec![(10.0, 100.0), (f64::NAN, 1.0), (0.0, 0.0), (5.0, 25.0)];
    let series = vec![
        Series { name: "lru".into(), points, is_optimum: false },
        Series { name: "belady".into(), points: vec![], is_optimum: true },
    ];
    let text = line_plot_svg(&LinePlot { title: HOSTILE.into(), series, ..LinePlot::default() });
    let svg = Document::parse(&text).unwrap();
    assert_eq!(svg.root_element().attribute("aria-label"), Some(SHOWN));
    assert!(text.contains(">belady (optimum)<"));
    let path = of_class(&svg, "curve")[0].attribute("d").unwrap();
    let path: Vec<f64> = path[1..].split(['L', ' ']).map(|it| it.parse().unwrap()).collect();
    let [x0, y0, x1, y1, x2, y2] = path[..] else { panic!("expected three points") };
    assert_eq!(((x1 - x0) / (x2 - x0), (y0 - y1) / (y0 - y2)), (0.5, 0.25));
    assert!(x0 < x2 && y2 < y0);
    assert!(!line_plot_svg(&LinePlot::default()).contains("NaN"));
}
